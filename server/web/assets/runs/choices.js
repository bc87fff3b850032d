import { Address } from "../address.js";

// These belong to the list, and stay while the visitor goes from one session to another.
const OF_THE_LIST = ["filter", "order"];

/** What the visitor has chosen in the Runs view. It lives in the address, so that a reload or a link shows the same. */
export class Choices extends EventTarget {
  session;
  #query = new URLSearchParams();
  #address;

  constructor(signal) {
    super();
    this.#address = new Address(signal);
  }

  /** Follows an address that the visitor has gone to. */
  open(session, query) {
    this.#address.forget();
    [this.session, this.#query] = [session, query];
  }

  get(name) {
    return this.#query.get(name) ?? undefined;
  }

  getAll(name) {
    return this.#query.getAll(name);
  }

  /** Sets each name to a value, a list of them or nothing. With `undoable`, Back returns to the choices before. */
  change(changes, { undoable = false } = {}) {
    for (const [name, values] of Object.entries(changes)) {
      this.#query.delete(name);
      for (const value of [values ?? []].flat()) this.#query.append(name, value);
    }
    if (undoable) this.#address.beginEntry();
    this.#address.set(address(this.session, this.#query));
    this.announce();
  }

  announce() {
    this.dispatchEvent(new Event("change"));
  }

  /** Returns the address of a session, or with none that of the list. */
  link(session) {
    return address(session, new URLSearchParams([...this.#query].filter(([name]) => OF_THE_LIST.includes(name))));
  }
}

const address = (session, query) => `#/runs${session ? `/${encodeURIComponent(session)}` : ""}${query.size ? `?${query}` : ""}`;
