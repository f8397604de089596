"""Between text and token numbers.

python tokens.py sentences TEXT...   a line of the encoder's numbers for each text
python tokens.py question TEXT       the number that ends an answer, then the decoder's numbers for a chat's first turn
python tokens.py answer              the text of the decoder's numbers on standard input, as they come
"""

import sys

from huggingface_hub import hf_hub_download
from models import DECODER, ENCODER
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

job, *texts = sys.argv[1:]
tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER if job == "sentences" else DECODER, "tokenizer.json"))
tokenizer.no_padding()
tokenizer.no_truncation()
if job == "sentences":
    for text in texts:
        print(*tokenizer.encode(text).ids)
elif job == "question":
    turn = f"<|im_start|>user\n{texts[0]}<|im_end|>\n<|im_start|>assistant\n"
    print(tokenizer.token_to_id("<|im_end|>"), *tokenizer.encode(turn).ids)
else:
    stream = DecodeStream()
    for line in sys.stdin:
        print(stream.step(tokenizer, int(line)) or "", end="", flush=True)
    print()
