const REFRESH_MS = 2000;
const TIMEOUT_MS = 30000;
const UNREACHABLE = "The daemon does not answer.";
let latestRefresh = 0;

function say(id, text) {
  const notice = document.getElementById(id);
  notice.textContent = text;
  notice.hidden = !text;
}

// The key opens the API. Unlike a cookie, what is stored here goes to no other port of this host.
const handed = document.querySelector("meta[name=session-key]");
if (handed) localStorage.setItem("session-key", handed.content);
if (new URLSearchParams(location.search).has("code")) history.replaceState(null, "", location.pathname);

async function request(url, options = {}) {
  const headers = { ...options.headers, Authorization: `Bearer ${localStorage.getItem("session-key")}` };
  const response = await fetch(url, { ...options, headers }).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok || response.headers.get("Content-Type")?.includes("html")) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(typeof body.detail === "string" ? body.detail : `The daemon answered ${response.status}.`);
}

// The spaces between a section's blocks are not shown, and would shift the cards against each other.
const matters = (node) => !(node.parentNode.nodeName === "SECTION" && node.nodeType === Node.TEXT_NODE);

// Patches in place, so that focus, a selection, a half-made click and loaded figures outlive a refresh.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE || shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) {
    shown.replaceWith(fresh);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "aria-disabled") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const after = [...fresh.childNodes].filter(matters);
  const ids = (nodes) => new Set(nodes.map((node) => node.id).filter(Boolean));
  const wanted = ids(after);
  const before = [...shown.childNodes].filter(matters).filter((child) => !child.id || wanted.has(child.id) || child.remove());
  const present = ids(before);
  for (const child of after) {
    if (!before.length || (child.id && !present.has(child.id))) shown.insertBefore(child, before[0] ?? null);
    else patch(before.shift(), child);
  }
  before.forEach((child) => child.remove());
}

async function refresh() {
  const mine = ++latestRefresh;
  try {
    const response = await request(location.pathname + location.search, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (mine === latestRefresh) patch(document.querySelector("main"), page.querySelector("main"));
    say("offline", "");
    if (document.getElementById("outcome").textContent === UNREACHABLE) say("outcome", "");
    for (const image of document.images) {
      if (image.complete && !image.naturalWidth) image.src = image.getAttribute("src");
    }
  } catch (error) {
    say("offline", `This page is out of date, and keeps trying to reach the daemon. ${error.message}`);
  }
}

async function download(url, name) {
  say("outcome", `Building ${name}…`);
  const response = await request(url);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), TIMEOUT_MS);
  say("outcome", JSON.parse(response.headers.get("Tunefarm-Warnings") ?? "[]").join(" "));
}

async function addTrials(url, done) {
  const typed = prompt(`It has made ${done} trials. How many more?`, Math.max(done, 100));
  if (typed === null) return;
  if (!/^\s*[1-9]\d{0,7}\s*$/.test(typed)) throw new Error("Give the number of trials in digits, such as 500.");
  const settings = { trials: done + Number(typed), time_limit: null };
  await request(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ settings }) });
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button || button.ariaDisabled || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
  const { post, download: url, file, trials, remove } = button.dataset;
  // A button that is really disabled loses the focus.
  button.ariaDisabled = "true";
  say("outcome", "");
  try {
    if (trials) await addTrials(post, Number(trials));
    else if (remove) await request(remove, { method: "DELETE" });
    else await (post ? request(post, { method: "POST" }) : download(url, file));
  } catch (error) {
    say("outcome", error.message);
  }
  await refresh();
  button.ariaDisabled = null;
});

for (;;) {
  await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  if (!document.hidden) await refresh();
}
