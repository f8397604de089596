const ARRAYS = {
  float16: Uint16Array, // the bits, as in C
  bfloat16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};

/** Every error that a caller can cause. `status` is the name that the C interface has for it. */
export class OpkilnError extends Error {
  constructor(status, message, options) {
    super(message, options);
    this.name = "OpkilnError";
    this.status = `OPKILN_${status}`;
  }
}

const quoted = JSON.stringify;
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const isOpen = (size) => typeof size === "string";
const kindOf = (value) => value?.[Symbol.toStringTag] ?? (value === null ? "null" : typeof value);

function refuse(message, status = "BAD_ARGUMENT") {
  throw new OpkilnError(status, message);
}

function checkStatus(status, symbol, detail = "") {
  const [name, meaning] = MODULE.statuses[status];
  if (status) refuse(`${symbol} returned OPKILN_${name} (${meaning})${detail}`, name);
}

/** The bytes that a source is, or that lie at its address. */
async function bytesOf(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (kindOf(source).endsWith("ArrayBuffer")) return new Uint8Array(source);
  const isAddress = typeof source === "string" || source instanceof URL;
  if (!isAddress && !source?.arrayBuffer) refuse(`cannot load from ${kindOf(source)}; give a URL, a Response or bytes`);
  try {
    const isFile = /^file:/.test(source), isPath = !globalThis.location && !/^(https?|data|blob):/.test(source);
    if (isAddress && globalThis.process?.versions?.node && (isFile || isPath)) {
      const library = "node:fs/promises"; // as a variable, so that bundlers for the web leave it alone
      const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ library);
      return await readFile(isFile ? new URL(source) : source);
    }
    const response = isAddress ? await fetch(source) : source;
    if (response.ok === false) throw new Error(`the server answered ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (cause) {
    const place = isAddress ? String(source).slice(0, 200) : source.url;
    throw new OpkilnError("BAD_ARGUMENT", `cannot load ${place}: ${cause.message}; give load() its address`, { cause });
  }
}

async function compiled(source) {
  if (source instanceof WebAssembly.Module) return source;
  const bytes = await bytesOf(source);
  try {
    return await WebAssembly.compile(bytes);
  } catch (cause) {
    if (String.fromCharCode(...bytes.subarray(0, 4)) !== "\0asm") refuse(`what was loaded is not ${MODULE.name}.wasm`);
    const reason = `this engine lacks the instructions of ${MODULE.variants.at(-1)}, or ${MODULE.name}.wasm is damaged`;
    throw new OpkilnError("UNSUPPORTED_MACHINE", `${reason}: ${cause.message}`, { cause });
  }
}

/** An input as a typed array, with its shape if the caller gave one. Numbers take the port's type if they fit. */
function inputOf(port, given) {
  const type = ARRAYS[port.dtype], shape = given?.shape, data = given?.data ?? given;
  if (kindOf(data).replace("Clamped", "") === type.name) return { data, shape };
  const wanted = `the input ${quoted(port.name)} must be ${type.name} (${port.dtype})`;
  const numbers = Array.isArray(data) ? data : [data];
  if (/float16/.test(port.dtype) || !numbers.every((x) => ["number", "bigint", "boolean"].includes(typeof x))) {
    const quantized = typeof port.scale === "number" && kindOf(data).startsWith("Float");
    const remedy = quantized ? `; quantize it with the scale ${port.scale} and the zero point ${port.zeroPoint}` : "";
    refuse(`${wanted}, and is ${kindOf(data)}${remedy}`);
  }
  const converted = (x) => (type.name.startsWith("Big") ? BigInt(Number.isInteger(Number(x)) ? x : 0) : Number(x));
  const typed = type.from(numbers, converted);
  const wrong = port.dtype.startsWith("float") ? -1 : numbers.findIndex((x, i) => typed[i] != x);
  if (wrong >= 0) refuse(`${wanted}, which cannot hold ${numbers[wrong]}`);
  return { data: typed, shape };
}

function inputsOf(ports, given) {
  const known = () => `the inputs are ${ports.map((port) => quoted(port.name)).join(", ") || "none"}`;
  if (kindOf(given) !== "object" || Array.isArray(given)) refuse(`inputs come in an object, by name; ${known()}`);
  for (const name of Object.keys(given)) {
    if (!ports.some((port) => port.names.includes(name))) refuse(`there is no input ${quoted(name)}; ${known()}`);
  }
  return ports.map((port) => {
    const [name, other] = port.names.filter((each) => Object.hasOwn(given, each));
    if (other !== undefined) refuse(`the input ${quoted(port.name)} is given under two of its names`);
    if (name === undefined && port.default === undefined) refuse(`the input ${quoted(port.name)} is missing; ${known()}`);
    return inputOf(port, name === undefined ? port.default : given[name]);
  });
}

/** The sizes of one call, by the names and formulas that shapes have for them. */
class Sizes extends Map {
  constructor(signature, given = {}) {
    super(Object.entries(given));
    this.signature = signature;
    for (const name of this.keys()) {
      if (!signature.dims.includes(name)) refuse(`there is no dimension ${quoted(name)}, only ${quoted(signature.dims)}`);
    }
  }

  /** NaN while it is unknown. */
  of(size) {
    if (!isOpen(size)) return size;
    const formula = this.signature.formulas.get(size);
    return formula ? Math.max(formula((name) => this.of(name)), 0) : (this.get(size) ?? NaN);
  }

  learn(size, value) {
    if (isOpen(size) && !this.has(size) && !this.signature.formulas.has(size)) this.set(size, value);
  }

  /** An input without a shape shows a dimension by its length, once its other sizes are known. */
  learnFrom(ports, inputs) {
    ports.forEach((port, i) => inputs[i].shape?.forEach?.((value, axis) => this.learn(port.shape[axis], Number(value))));
    for (let before = -1; before < this.size; ) {
      before = this.size;
      ports.forEach((port, i) => {
        const unknown = port.shape.filter((size) => Number.isNaN(this.of(size)));
        const value = inputs[i].data.length / product(port.shape.map((s) => (s === unknown[0] ? 1 : this.of(s))));
        if (unknown.length === 1 && Number.isInteger(value)) this.learn(unknown[0], value);
      });
    }
  }

  checkBounds() {
    for (const [name, value] of this) {
      const [least, most] = this.signature.bounds.get(name) ?? [0, 2 ** 31 - 1];
      if (Number.isInteger(value) && value >= least && value <= most) continue;
      refuse(`${name} is ${value}, and the module takes ${least} to ${most}`, "BAD_DIMENSION");
    }
  }

  checkInput(port, { data, shape }) {
    const wanted = port.shape.map((size) => this.of(size));
    if (data.length === product(wanted) && (!shape || `${shape}` === `${wanted}`)) return;
    const sizes = port.shape.map((size, axis) => (isOpen(size) && wanted[axis] >= 0 ? `${size}=${wanted[axis]}` : size));
    const found = `${data.length} elements${shape ? ` and the shape [${shape}]` : ""}`;
    const remedy = !shape && wanted.includes(NaN) ? "; give it as { data, shape }" : "";
    refuse(`the input ${quoted(port.name)} has ${found}, and must have the shape [${sizes}]${remedy}`, "BAD_DIMENSION");
  }

  /** In elements. A stride that is still open becomes the dense one. */
  stridesOf(port, shape) {
    const strides = [];
    for (let axis = shape.length - 1, span = 1; axis >= 0; axis--) {
      this.learn(port.strides[axis], span);
      strides[axis] = this.of(port.strides[axis]);
      span = strides[axis] * Math.max(shape[axis], 1);
    }
    return strides;
  }
}

/** A tensor's place in the module's memory. Callers' arrays are dense, whatever strides it has there. */
class Place {
  constructor(port, sizes, heap) {
    const shape = (port.room ?? port.shape).map((size) => sizes.of(size));
    if (shape.includes(NaN)) refuse(`no input shows the shape [${port.shape}] of ${quoted(port.name)}; give { dims }`);
    const strides = port.strides && sizes.stridesOf(port, shape), count = product(shape);
    this.length = strides && count ? shape.reduce((last, size, axis) => last + (size - 1) * strides[axis], 1) : count;
    Object.assign(this, { heap, strides, type: ARRAYS[port.dtype] });
    this.address = heap.take(this.length * this.type.BYTES_PER_ELEMENT);
  }

  get elements() {
    return this.heap.view(this.address, this.length, this.type);
  }

  /** Calls `visit(index in a dense array, index here, count)` for each run of neighbouring elements. */
  forEachRun(shape, visit) {
    const count = product(shape), run = !this.strides ? count : this.strides.at(-1) === 1 ? shape.at(-1) : 1;
    for (let dense = 0; dense < count; dense += run) {
      let index = 0;
      for (let axis = shape.length - 1, rest = dense; rest; rest = Math.floor(rest / shape[axis--])) {
        index += (rest % shape[axis]) * this.strides[axis];
      }
      visit(dense, index, run);
    }
  }

  write(data, shape) {
    const { elements } = this;
    this.forEachRun(shape, (dense, index, count) => elements.set(data.subarray(dense, dense + count), index));
  }

  read(shape) {
    const { elements } = this, data = new this.type(product(shape));
    this.forEachRun(shape, (dense, index, count) => data.set(elements.subarray(index, index + count), dense));
    return Object.defineProperty(data, "shape", { value: shape });
  }
}

/** The one state of a function that is in the module's memory. Other streams' states wait outside. */
class StateSlot {
  #waiting = new WeakMap(); // null stands for zeros

  constructor(heap, bytes) {
    Object.assign(this, { heap, length: bytes, address: heap.take(bytes) });
    this.own = this.current = this.newState();
  }

  get bytes() {
    return this.heap.view(this.address, this.length);
  }

  newState(bytes = null) {
    const state = Object.freeze({
      reset: () => void (state === this.current ? this.bytes.fill(0) : this.#waiting.set(state, null)),
      copy: () => this.newState(state === this.current ? this.bytes.slice() : this.#waiting.get(state)),
    });
    this.#waiting.set(state, bytes);
    return state;
  }

  enter(state) {
    if (!this.#waiting.has(state)) refuse("the state must come from this module's newState, for the same function");
    if (state === this.current) return;
    this.#waiting.set(this.current, this.bytes.slice());
    const bytes = this.#waiting.get(state);
    bytes ? this.bytes.set(bytes) : this.bytes.fill(0);
    this.#waiting.set((this.current = state), null);
  }

  /** The open extents of its tensors, which are 0 before the first call. */
  extents(count) {
    return Array.from(this.heap.view(this.address + 8, count, BigInt64Array), Number);
  }
}

function call({ exports, heap }, signature, slot, given, dims) {
  const inputs = inputsOf(signature.inputs, given), sizes = new Sizes(signature, dims);
  if (signature.dims.length) sizes.learnFrom(signature.inputs, inputs);
  slot?.extents(signature.extents.length).forEach((extent, i) => {
    const name = signature.extents[i];
    sizes.learn(name, Math.max(extent, signature.bounds.get(name)[0]));
  });
  sizes.checkBounds();
  signature.inputs.forEach((port, i) => sizes.checkInput(port, inputs[i]));

  const shapeOf = (port) => port.shape.map((size) => sizes.of(size));
  const sources = signature.inputs.map((port) => new Place(port, sizes, heap));
  const results = signature.outputs.map((port) => new Place(port, sizes, heap));
  const longs = signature.dims.map((name) => BigInt(sizes.get(name) ?? refuse(`no input shows ${name}; give { dims }`)));
  const workspace = heap.take(exports[signature.workspace](...longs, 1) >>> 0);
  signature.inputs.forEach((port, i) => sources[i].write(inputs[i].data, shapeOf(port)));
  const addresses = [...sources, ...results, ...(slot ? [slot] : [])].map((each) => each.address);
  const status = exports[signature.symbol](...addresses, ...longs, workspace, 0);
  if (status) checkStatus(status, signature.symbol, [...sizes].map(([name, size]) => `, with ${name}=${size}`).join(""));

  signature.outputs.forEach((port, i) => port.isSize && sizes.set(port.name, Number(results[i].elements[0])));
  const pairs = signature.outputs.map((port, i) => [port.name, results[i].read(shapeOf(port))]);
  return Object.fromEntries(pairs.filter((_, i) => !signature.outputs[i].isSize));
}

function signatureOf(name) {
  const { functions } = MODULE, only = name === undefined && functions.length === 1 && functions[0];
  const found = only || functions.find((each) => each.names.includes(name ?? ""));
  if (found) return found;
  const problem = name === undefined ? "has several functions" : `has no function ${quoted(name)}`;
  refuse(`${MODULE.name} ${problem}; give { function } one of ${quoted(functions.map((each) => each.name))}`);
}

function described({ name, inputs, outputs, dims }) {
  const port = ({ name, dtype, shape, scale, zeroPoint }) => ({ name, dtype, shape, ...(scale && { scale, zeroPoint }) });
  const results = outputs.filter((each) => !each.isSize);
  return JSON.parse(quoted({ name, inputs: inputs.map(port), outputs: results.map(port), dims }));
}

/** The module, with a memory of its own. `source` is its binary's address, a Response, bytes or a WebAssembly.Module. */
export default async function load(source = MODULE.binary(), { variant, weights = MODULE.weights?.() } = {}) {
  const { name, variants } = MODULE;
  if (variant !== undefined && !variants.includes(variant)) refuse(`the variants of ${name} are ${quoted(variants)}`);
  const fetched = async (address) => address && bytesOf(await address);
  const [module, external] = await Promise.all([Promise.resolve(source).then(compiled), fetched(weights)]);
  if (contentsOf(module).id !== MODULE.id) refuse(`${name}.wasm and ${name}.mjs are from different builds; renew both`);
  const engine = await instantiate(module, variant ? [variant] : variants, external);
  if (!engine) refuse(`this engine lacks the instructions of ${variant}`, "UNSUPPORTED_MACHINE");
  checkStatus(engine.status, `${name}_set_weights`);

  const { heap } = engine, stateful = MODULE.functions.filter((each) => each.stateBytes);
  const slots = new Map(stateful.map((each) => [each, new StateSlot(heap, each.stateBytes)])), free = heap.top;
  const slotOf = (signature) => slots.get(signature) ?? refuse(`${signature.symbol} keeps no state`);
  return {
    variant: engine.variant,
    functions: MODULE.functions.map(described),
    newState: (chosen) => slotOf(signatureOf(chosen)).newState(),
    reset: () => slots.forEach((slot) => slot.own.reset()),
    run(inputs = {}, { function: chosen, dims, state } = {}) {
      const signature = signatureOf(chosen), slot = state ? slotOf(signature) : slots.get(signature);
      slot?.enter(state ?? slot.own);
      heap.top = free;
      return call(engine, signature, slot, inputs, dims);
    },
  };
}
