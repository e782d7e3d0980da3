// Keeps the page up to date, and sends its forms, without disturbing the person who is using it.
(() => {
  "use strict";

  const live = document.getElementById("live");
  const notice = document.getElementById("notice");
  let timer;
  let newestRequest = 0;
  let noticeIsFromRefresh = false;

  // Changes only what differs, so typed text, focus, scrolling and opened details all stay.
  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || name === "style" && old.matches("textarea")) continue;
      if (value === null) old.removeAttribute(name);
      else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
    }
    // Moving a node would take its focus, so matches are sought only ahead, and the rest removed.
    const wanted = new Set([...fresh.childNodes].map(identity));
    const spare = [...old.childNodes];
    for (const child of [...fresh.childNodes]) {
      while (spare.length && !wanted.has(identity(spare[0]))) spare.shift().remove();
      if (spare.length && identity(spare[0]) === identity(child)) patch(spare.shift(), child);
      else old.insertBefore(child, spare[0] ?? null);
    }
    spare.forEach((node) => node.remove());
  }

  function identity(node) {
    return `${node.nodeName} ${node.getAttribute?.("id") ?? ""}`;
  }

  // Blank text between blocks comes and goes with them, and would throw the matching out of step.
  function withoutBlanks(root) {
    for (const block of root.querySelectorAll("div, section, form, tr")) {
      for (const side of [block.previousSibling, block.nextSibling]) {
        if (side?.nodeType === Node.TEXT_NODE && !side.data.trim()) side.remove();
      }
    }
    return root;
  }

  async function load(url, options) {
    // Rebuilt from the origin, because fetch refuses an address that holds a password.
    const { pathname, search } = new URL(url);
    const response = await fetch(location.origin + pathname + search, options).catch(() => {
      throw new Error("Flower does not answer.");
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("live");
    if (fresh) return withoutBlanks(fresh);
    throw new Error(page.getElementById("refusal")?.textContent ?? `Flower answered ${response.status}.`);
  }

  function tell(message, fromRefresh) {
    notice.textContent = message;
    notice.hidden = !message;
    noticeIsFromRefresh = fromRefresh;
  }

  function schedule() {
    clearTimeout(timer);
    if (live.dataset.refreshSeconds) timer = setTimeout(refresh, live.dataset.refreshSeconds * 1000);
  }

  async function refresh() {
    if (document.hidden) return schedule();
    const request = ++newestRequest;
    try {
      const fresh = await load(location.href);
      if (request !== newestRequest) return;
      patch(live, fresh);
      if (noticeIsFromRefresh) tell("");
    } catch (error) {
      if (request !== newestRequest) return;
      tell(`This page is out of date. ${error.message}`, true);
    }
    schedule();
  }

  async function send(event) {
    const { target: form, submitter: button } = event;
    if (form.method !== "post") return;
    event.preventDefault();
    if (button.dataset.confirm && !confirm(button.dataset.confirm)) return;
    const body = new URLSearchParams(new FormData(form, button));
    clearTimeout(timer);
    newestRequest++;
    button.disabled = true;
    try {
      const url = button.hasAttribute("formaction") ? button.formAction : form.action;
      patch(live, await load(url, { method: "POST", body }));
      form.reset();
      tell("");
    } catch (error) {
      tell(error.message, false);
    }
    button.disabled = false;
    schedule();
  }

  if (live) {
    withoutBlanks(live).addEventListener("submit", send);
    // By the second click of a double click, the button may be the next question's.
    live.addEventListener("click", (event) => {
      if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
    });
    schedule();
  }
})();
