// An engine refuses a whole binary for one instruction that it lacks. So a module's binary is its least variant, and
// holds the richer ones, and the weights that all share, in custom sections.

const ALIGNMENT = 64, PAGE_BYTES = 65536;

/** The first section of that name, if there is one. */
const section = (module, name) => WebAssembly.Module.customSections(module, name)[0];

/** What a binary says of itself: its `id`, its `variants` from the best on, and the symbol that takes its `weights`. */
export function contentsOf(module) {
  const text = section(module, "opkiln");
  return text ? JSON.parse(new TextDecoder().decode(text)) : { variants: [null] };
}

/** The memory above a binary's own data, which nothing else uses. */
class Heap {
  constructor(memory) {
    this.memory = memory;
    this.top = memory.buffer.byteLength;
  }

  /** The address of that many bytes. Setting `top` back gives them up. A RangeError says that there is no room. */
  take(bytes) {
    const address = Math.ceil(this.top / ALIGNMENT) * ALIGNMENT;
    const missing = address + bytes - this.memory.buffer.byteLength;
    if (missing > 0) this.memory.grow(Math.min(Math.ceil(missing / PAGE_BYTES), 65536));
    this.top = address + bytes;
    return address;
  }

  /** It lasts only until the next `take`. */
  view(address, length, type = Uint8Array) {
    return new type(this.memory.buffer, address, length);
  }
}

/** Start the first of `variants` that this engine runs, or give null. `status` is the library's word on its weights. */
export async function instantiate(module, variants, weights) {
  const contents = contentsOf(module);
  for (const variant of variants) {
    const richer = variant !== contents.variants.at(-1) && section(module, `opkiln.${variant}`);
    if (richer && !WebAssembly.validate(richer)) continue;
    // Only a profiling build has this import.
    const clock_time_get = (clock, precision, address) => {
      heap.view(address >>> 0, 1, BigInt64Array)[0] = BigInt(Math.round(performance.now() * 1e6));
      return 0;
    };
    const imports = { wasi_snapshot_preview1: { clock_time_get }, env: { emscripten_notify_memory_growth() {} } };
    const { exports } = await WebAssembly.instantiate(richer ? await WebAssembly.compile(richer) : module, imports);
    const heap = new Heap(exports.memory);
    exports._initialize?.();
    let status = 0;
    if (contents.weights) {
      weights ??= new Uint8Array(section(module, "opkiln.weights"));
      const address = heap.take(weights.length);
      heap.view(address, weights.length).set(weights);
      status = exports[contents.weights](address, weights.length);
    }
    return { exports, heap, variant, status };
  }
  return null;
}
