// Answers each picture's file with the picture and a mask, which is opaque where a person is.
import load from "./segmenter.mjs";

const loading = load();

function frameOf(picture, width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(picture, 0, 0, width, height);
  return context.getImageData(0, 0, width, height).data.filter((_, i) => i % 4 !== 3); // without alpha
}

async function segment(file) {
  const [net, picture] = await Promise.all([loading, createImageBitmap(file)]);
  const [, height, width] = net.functions[0].inputs[0].shape;
  const frame = frameOf(picture, width, height);

  const start = performance.now();
  const { activation_10: chances } = net.run({ input_1: frame });
  const milliseconds = performance.now() - start;

  const mask = new ImageData(width, height);
  chances.forEach((chance, pixel) => (mask.data[4 * pixel + 3] = 255 * chance));
  const share = chances.filter((chance) => chance > 0.5).length / chances.length;
  return { picture, mask: await createImageBitmap(mask), share, milliseconds, variant: net.variant };
}

addEventListener("message", async ({ data }) => {
  postMessage(await segment(data).catch((error) => ({ error: error.message })));
});
