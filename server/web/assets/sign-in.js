import { setToken } from "./api.js";
import { h, notice } from "./dom.js";

export function signInView({ refused, onToken }) {
  const problem = notice();
  // With no name, the field could not end up in a URL even if the form were submitted.
  const field = h("input", { id: "token", type: "password", autocomplete: "current-password", required: true, disabled: !isSecureContext });
  const onsubmit = (event) => {
    event.preventDefault();
    const token = field.value.trim();
    if (!/^[!-~]+$/.test(token)) return problem.show("A token has no spaces and only ASCII characters. Paste it again.");
    setToken(token);
    onToken();
  };
  if (!isSecureContext) problem.show("This connection is not encrypted, so the page will not send a token. Use HTTPS, or a tunnel to localhost.");
  else if (refused) problem.show("The server refused the token. It may be mistyped or revoked.");
  return {
    element: h("form", { class: "sign-in card", onsubmit },
      h("h1", {}, "Sign in"),
      h("p", { class: "muted" }, "This server asks for a token. One with the role “read” is enough, and it is kept only in this tab."),
      h("label", { for: "token" }, "Token"),
      field,
      problem.element,
      h("button", { class: "primary", disabled: !isSecureContext }, "Sign in")),
    open() {
      document.title = "Sign in · optstate";
      field.focus();
    },
  };
}
