const REFRESH_MS = 2000;
const TIMEOUT_MS = 30000;
let latestRefresh = 0;

function say(id, text) {
  const notice = document.getElementById(id);
  notice.textContent = text;
  notice.hidden = !text;
}

async function request(url, options) {
  const response = await fetch(url, options);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(typeof body.detail === "string" ? body.detail : `The daemon answered ${response.status}.`);
}

// Patches in place, so that focus, a selection, a half-made click and loaded figures outlive a refresh.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE || shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) {
    shown.replaceWith(fresh);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "disabled") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const before = [...shown.childNodes];
  const after = [...fresh.childNodes];
  after.forEach((child, index) => (before[index] ? patch(before[index], child) : shown.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

async function refresh() {
  const mine = ++latestRefresh;
  try {
    const response = await request(location.pathname + location.search, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (mine === latestRefresh) patch(document.querySelector("main"), page.querySelector("main"));
    say("offline", "");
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

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button || (button.dataset.confirm && !confirm(button.dataset.confirm))) return;
  const { post, download: url, file } = button.dataset;
  button.disabled = true;
  say("outcome", "");
  try {
    await (post ? request(post, { method: "POST" }) : download(url, file));
  } catch (error) {
    say("outcome", error.message);
  }
  await refresh();
  button.disabled = false;
});

for (;;) {
  await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  if (!document.hidden) await refresh();
}
