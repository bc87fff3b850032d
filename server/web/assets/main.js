import { forgetToken, hasToken } from "./api.js";
import { explorerView } from "./explorer/view.js";
import { runsView } from "./runs/view.js";
import { signInView } from "./sign-in.js";

// A view is a function of a signal, which ends it. It returns its element, and `open` to follow the address.
const views = { runs: runsView, explorer: explorerView };
const signOut = document.getElementById("sign-out");
let shown;

function show(name, makeView) {
  shown?.lifetime.abort();
  const lifetime = new AbortController();
  shown = { name, lifetime, ...makeView(lifetime.signal) };
  document.querySelector("main").replaceChildren(shown.element);
  signOut.hidden = !hasToken();
}

/** Follows an address such as #/runs/NAME or #/explorer?lr=0.5. */
function route() {
  const [, first, session, query] = location.hash.match(/^#\/(\w+)\/?([^?]*)\??(.*)/) ?? [];
  const name = Object.hasOwn(views, first) ? first : "runs";
  for (const link of document.querySelectorAll("[data-view]")) link.ariaCurrent = link.dataset.view === name ? "page" : null;
  if (shown?.name !== name) show(name, views[name]);
  shown.open({ session, query: new URLSearchParams(query) });
}

addEventListener("hashchange", route);
addEventListener("unauthenticated", () => {
  const refused = hasToken();
  forgetToken();
  show("sign-in", () => signInView({ refused, onToken: route }));
  shown.open();
});
signOut.addEventListener("click", () => {
  forgetToken();
  location.reload();
});
route();
