/** A typed array, row-major. Outputs come so, and an input that has a shape shows its run-time dimensions by it. */
export type Shaped<T> = T & { readonly shape: readonly number[] };

/** Numbers are converted if they fit. */
export type Input<T> = T | Numbers | { readonly data: T | Numbers; readonly shape: readonly number[] };
type Numbers = number | bigint | boolean | readonly (number | bigint | boolean)[];

export interface Port {
  name: string;
  dtype: string;
  /** A string is a run-time dimension, or a formula of them. */
  shape: (number | string)[];
  scale?: number | number[];
  zeroPoint?: number | number[];
}

/** One stream's state. */
export interface State {
  /** Back to the start of a stream. */
  reset(): void;
  /** A state that goes on from the same point. */
  copy(): State;
}

export interface RunOptions {
  /** Run-time dimensions that no input shows. */
  dims?: Record<string, number>;
  /** In place of the module's own. */
  state?: State;
}

export interface Module {
  /** The instruction set that was chosen for this engine. */
  readonly variant: Variant;
  readonly functions: { name: string; inputs: Port[]; outputs: Port[]; dims: string[] }[];
  /** A reset state for one more stream, to pass to `run`. */
  newState(name?: string): State;
  /** Take the module's own state back to the start of a stream. */
  reset(): void;
  readonly run: Run;
}

/** Every error that a caller can cause. */
export class OpkilnError extends Error {
  readonly status: Status;
}

/** An address, or in Node a path. Or else a Response, a Blob or bytes. */
type Source = string | { href: string } | { arrayBuffer(): Promise<ArrayBuffer> } | ArrayBuffer | ArrayBufferView;

/** The module, with a memory of its own. Without a source, the binary is looked for beside this file. */
export default function load(
  source?: Source | Promise<Source> | WebAssembly.Module,
  options?: { variant?: Variant; weights?: Source | Promise<Source> },
): Promise<Module>;
