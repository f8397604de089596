// What harness.c does, for WebAssembly under Node. Its one argument is the file that node.py describes a binary in.
//
// WebAssembly has no inaccessible pages. Every buffer lies between poisoned margins instead, which are checked
// afterwards, as the inputs are. So a stray read shows only if a result depends on it.
import fs from "node:fs";
import vm from "node:vm";
import { contentsOf, instantiate } from "../features/wasm32.mjs";

const MARGIN = 4096, ALIGNMENT = 64;
const [ALIGNED, AT_START, AT_END, ONE_ELEMENT_IN] = [0, 1, 2, 3];

let current = 0;

class Failure extends Error {
  constructor(kind, detail = "") {
    super(detail);
    this.kind = kind;
  }
}

class Job {
  #at = 0;

  constructor(bytes) {
    this.all = bytes;
  }

  bytes(count) {
    if (this.#at + count > this.all.length) throw new Failure("broken", "the job was cut short");
    return this.all.subarray(this.#at, (this.#at += count));
  }

  long() {
    return this.bytes(8).readBigInt64LE();
  }

  words(count) {
    return Array.from({ length: count }, () => Number(this.long()));
  }
}

const wordBytes = (...words) => Buffer.from(BigInt64Array.from(words, BigInt).buffer);

class Call {
  constructor(job, { exports, heap }, entries) {
    const [index, , placement, poison, headerBytes, dimCount, inputs, outputs] = job.words(8);
    const dims = Array.from({ length: dimCount }, () => job.long());
    Object.assign(this, { heap, placement, poison, buffers: [] });
    for (let i = 0; i < inputs + outputs; i++) {
      const [bytes, element] = job.words(2);
      const isState = headerBytes && i === inputs + outputs - 1;
      const buffer = this.place(i < inputs ? `input ${i}` : `output ${i - inputs}`, bytes, isState ? ALIGNMENT : element);
      const content = i < inputs || isState ? job.bytes(bytes) : null;
      if (content) heap.view(buffer.address, bytes).set(content);
      if (isState) this.state = { address: buffer.address, header: content.subarray(0, headerBytes) };
      Object.assign(buffer, i < inputs ? { constant: content } : { isOutput: true });
    }
    const tensors = this.buffers.map((buffer) => buffer.address);
    const workspace = this.place("the workspace", exports[entries[index].workspace_symbol](...dims, 1) >>> 0, ALIGNMENT);
    this.run = exports[entries[index].symbol].bind(null, ...tensors, ...dims, workspace.address, 0);
  }

  place(name, bytes, element) {
    const offset = { [ALIGNED]: 0, [AT_START]: 0, [AT_END]: -bytes & (ALIGNMENT - element), [ONE_ELEMENT_IN]: element };
    const length = bytes + 2 * MARGIN, start = this.heap.take(length);
    this.heap.view(start, length).fill(this.poison);
    this.buffers.push({ name, bytes, start, end: start + length, address: start + MARGIN + offset[this.placement] });
    return this.buffers.at(-1);
  }

  /** The status and the outputs. */
  runOnce() {
    const answer = [wordBytes(this.run())];
    for (const { name, bytes, start, end, address, constant, isOutput } of this.buffers) {
      const check = (from, expected) => {
        const found = this.heap.view(from, expected.length);
        if (expected.equals(found)) return;
        const at = from - address + found.findIndex((byte, i) => byte !== expected[i]);
        throw new Failure("crashed", `wrote to byte ${at} of ${name}, which has ${bytes} bytes`);
      };
      check(start, Buffer.alloc(address - start, this.poison));
      check(address + bytes, Buffer.alloc(end - address - bytes, this.poison));
      if (constant) check(address, constant);
      if (isOutput) answer.push(this.heap.view(address, bytes).slice());
    }
    return answer;
  }

  nanoseconds(repeats) {
    const { run, state, heap } = this, start = process.hrtime.bigint();
    for (let i = 0; i < repeats; i++) {
      // A cache would otherwise grow until calls are refused.
      if (state) heap.view(state.address, state.header.length).set(state.header);
      run();
    }
    return Number(process.hrtime.bigint() - start);
  }

  /** It also finds how many repeats fill a round. */
  warmUp(warmUpNanoseconds, roundNanoseconds) {
    let spent = 0, done = 0;
    do {
      const repeats = (done >> 2) + 1;
      spent += this.nanoseconds(repeats);
      done += repeats;
    } while (spent < warmUpNanoseconds);
    this.repeats = Math.floor((roundNanoseconds * done) / (spent + 1)) + 1;
  }
}

function answerTo(job, engine, { entries, timers }) {
  const [rounds, roundNanoseconds, warmUpNanoseconds, count] = job.words(4);
  const calls = [], answer = [Buffer.from("opkiln-answer\n")];
  const forEachCall = (action) => {
    for (current = 0; current < count; current++) action(calls[current]);
  };
  forEachCall(() => calls.push(new Call(job, engine, entries)));
  forEachCall((call) => answer.push(...call.runOnce()));
  if (rounds) forEachCall((call) => call.warmUp(warmUpNanoseconds, roundNanoseconds));
  const totals = timers ? engine.heap.view(engine.exports[timers.symbol].value, timers.count, BigInt64Array) : [];
  for (let round = 0; round < rounds; round++) {
    forEachCall((call) => {
      totals.fill(0n);
      answer.push(wordBytes(call.nanoseconds(call.repeats), call.repeats, ...totals));
    });
  }
  return Buffer.concat(answer);
}

function failureOf(error) {
  if (error instanceof Failure) return error;
  if (error.code === "ERR_SCRIPT_EXECUTION_TIMEOUT") return new Failure("timeout");
  if (error instanceof WebAssembly.RuntimeError) return new Failure("crashed", `trapped: ${error.message}`);
  return new Failure(error instanceof WebAssembly.CompileError ? "unsupported" : "broken", error.message);
}

try {
  const program = JSON.parse(fs.readFileSync(process.argv[2])), job = new Job(fs.readFileSync(0));
  const module = await WebAssembly.compile(fs.readFileSync(program.binary));
  const weights = program.weights && fs.readFileSync(program.weights);
  const engine = await instantiate(module, contentsOf(module).variants, weights);
  const timeout = Math.min(Math.ceil(job.words(1)[0] / 1000), 2 ** 31 - 1);
  // Only a script's time limit can end a call that does not return.
  process.stdout.write(vm.runInNewContext("work()", { work: () => answerTo(job, engine, program) }, { timeout }));
} catch (error) {
  const { kind, message } = failureOf(error);
  console.error(`\nopkiln-harness ${kind} ${current} ${message}`);
  process.exitCode = 3;
}
