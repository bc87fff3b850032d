// Safari refuses more than 100 changes of the address in 10 seconds.
const MIN_INTERVAL_MS = 120;
// Edits of one control that follow each other this closely are one drag or one word.
const GESTURE_MS = 1000;

/** Keeps the address up to date with a view, so that a copied link shows the same and Back undoes a change. */
export class Address {
  #wanted;
  #known = location.hash;
  #newEntry = false;
  #timer;
  #gesture = {};

  constructor(signal) {
    signal.addEventListener("abort", () => this.forget());
  }

  /** Makes the next address an entry of its own in the history, unless it continues a gesture on the same control. */
  beginEntry(control) {
    const continues = control && control === this.#gesture.control && performance.now() - this.#gesture.time < GESTURE_MS;
    this.#gesture = { control, time: performance.now() };
    if (continues) return;
    this.#write();
    this.#newEntry = true;
  }

  set(hash) {
    this.#wanted = hash;
    if (!this.#timer) this.#writeAndRest();
  }

  /** Drops what is not yet written, as when the visitor has gone to another address. */
  forget() {
    [this.#wanted, this.#newEntry, this.#gesture] = [undefined, false, {}];
    this.#known = location.hash;
  }

  #writeAndRest() {
    this.#timer = this.#wanted && setTimeout(() => this.#writeAndRest(), MIN_INTERVAL_MS);
    this.#write();
  }

  #write() {
    // The visitor may have gone to another address whose event has not come yet.
    if (!this.#wanted || location.hash !== this.#known) return;
    if (this.#wanted !== location.hash) history[this.#newEntry ? "pushState" : "replaceState"](null, "", this.#wanted);
    [this.#known, this.#wanted, this.#newEntry] = [location.hash, undefined, false];
  }
}
