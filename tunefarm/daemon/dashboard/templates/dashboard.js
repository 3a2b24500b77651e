const REFRESH_MS = 2000;
const PATIENCE_MS = 60000;
const UNREACHABLE = "The daemon does not answer.";
const NO_LIMITS = { time_limit: null, early_stopping: null, trials_per_task: null, until_converged: false };
const home = document.querySelector("nav a").href;
const narrow = matchMedia("(max-width: 820px)");
let latestRefresh = 0;
let drawing = false;

function say(id, text) {
  const notice = document.getElementById(id);
  const words = notice.querySelector("span");
  // A notice that was dismissed stays away until it has something new to say.
  if (words.textContent === text) return;
  words.textContent = text;
  notice.hidden = !text;
}

async function request(url, options = {}) {
  const headers = { ...options.headers, Authorization: `Bearer ${localStorage.getItem("session-key")}` };
  const response = await fetch(url, { ...options, headers }).catch((error) => {
    throw new Error(error.name === "TimeoutError" ? "The daemon is slow to answer." : UNREACHABLE);
  });
  const isOurPage = [401, 404].includes(response.status) && response.headers.get("Content-Type")?.includes("html");
  if (response.ok || isOurPage) return response;
  if (response.status === 401) throw new Error("This browser is signed out. Run `tunefarm sign-in` for a link.");
  const body = await response.json().catch(() => ({}));
  throw new Error(typeof body.detail === "string" ? body.detail : `The daemon answered ${response.status}.`);
}

// The spaces between blocks are not shown, and would shift the cards and charts against each other.
const matters = (node) => !(["MAIN", "SECTION"].includes(node.parentNode.nodeName) && node.nodeType === Node.TEXT_NODE);

// Patches in place, so that focus, a selection, a half-made click and loaded charts outlive a refresh.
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
  if (shown.matches(".figure")) return;
  const after = [...fresh.childNodes].filter(matters);
  const ids = (nodes) => new Set(nodes.map((node) => node.id).filter(Boolean));
  const wanted = ids(after);
  const before = [...shown.childNodes].filter(matters).filter((child) => !child.id || wanted.has(child.id) || child.remove());
  const present = ids(before);
  for (const child of after) {
    if (child.id && present.has(child.id)) {
      while (before.length && !before[0].id) before.shift().remove();
    }
    const isNew = child.id ? !present.has(child.id) : before[0]?.id;
    if (!before.length || isNew) shown.insertBefore(child, before[0] ?? null);
    else patch(before.shift(), child);
  }
  before.forEach((child) => child.remove());
}

// One at a time, and each to its end: charts are slow to draw, and a browser has few connections to one host.
async function drawCharts() {
  if (drawing) return;
  drawing = true;
  for (const chart of document.querySelectorAll(".figure")) {
    const url = `${chart.dataset.src}&narrow=${narrow.matches}`;
    if (chart.firstElementChild?.getAttribute("src") === url) continue;
    const image = new Image();
    image.alt = chart.dataset.alt;
    image.src = url;
    // The next refresh asks again for one that failed.
    await image.decode().then(() => chart.replaceChildren(image), () => {});
  }
  drawing = false;
}

async function refresh() {
  const mine = ++latestRefresh;
  try {
    const response = await request(location.pathname + location.search, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (mine === latestRefresh) patch(document.querySelector("main"), page.querySelector("main"));
    say("offline", "");
    if (document.querySelector("#outcome span").textContent === UNREACHABLE) say("outcome", "");
    drawCharts();
  } catch (error) {
    say("offline", `This page is out of date, and keeps trying. ${error.message}`);
  }
}

// By the button's name. Each is given what its job's controls state, and the button's value.
const actions = {
  pause: ({ url }) => request(`${url}/pause`, { method: "POST" }),

  resume: ({ url }) => request(`${url}/resume`, { method: "POST" }),

  async cancel({ job, url }) {
    if (confirm(`Cancel ${job}? Its trials are kept.`)) await request(`${url}/cancel`, { method: "POST" });
  },

  async addTrials({ job, url, done }) {
    const question = `How many more trials for ${job}? It has made ${done}. This lifts its limits on time and on each task.`;
    const typed = prompt(question, Math.max(done, 100))?.trim();
    if (typed === undefined) return;
    if (!/^([1-9]\d{0,7}|[1-9]\d{0,2}([,.'_\s]\d{3}){1,2})$/.test(typed)) throw new Error("Give a whole number of trials, such as 500.");
    const trials = Number(done) + Number(typed.replace(/\D/g, ""));
    const body = JSON.stringify({ settings: { trials, ...NO_LIMITS } });
    await request(`${url}/resume`, { method: "POST", headers: { "Content-Type": "application/json" }, body });
    say("outcome", `${job} goes on to a total of ${trials.toLocaleString("en")}.`);
  },

  async download({ job, url }, random) {
    if (random && !confirm(`${job} has no weights. Download a bundle with random ones, good for timing only?`)) return;
    say("outcome", `Building the bundle of ${job}…`);
    const response = await request(`${url}/bundle${random ? "?random_weights=true" : ""}`);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await response.blob());
    link.download = `${job}.tar.gz`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), PATIENCE_MS);
    say("outcome", JSON.parse(response.headers.get("Tunefarm-Warnings") ?? "[]").join(" "));
  },

  async remove({ job, url }) {
    if (!confirm(`Remove ${job} for good, with its files and the trials that no other job needs?`)) return;
    await request(url, { method: "DELETE" });
    if (!document.querySelector("main > .controls")) return say("outcome", `Removed ${job}.`);
    sessionStorage.setItem("outcome", `Removed ${job}.`);
    location.replace(home);
    await new Promise(() => {});
  },
};

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button || button.ariaDisabled) return;
  if (button.name === "dismiss") {
    button.parentElement.hidden = true;
    return;
  }
  // A button that is really disabled loses the focus.
  button.ariaDisabled = "true";
  say("outcome", "");
  try {
    await actions[button.name]({ ...button.parentElement.dataset }, button.value);
  } catch (error) {
    say("outcome", error.message);
  }
  await refresh();
  button.ariaDisabled = null;
});

// The key opens the API. Unlike a cookie, what is stored here goes to no other port of this host.
const handed = document.querySelector("meta[name=session-key]");
if (handed) localStorage.setItem("session-key", handed.content);
if (new URLSearchParams(location.search).has("code")) history.replaceState(null, "", location.pathname);

say("outcome", sessionStorage.getItem("outcome") ?? "");
sessionStorage.removeItem("outcome");
narrow.addEventListener("change", drawCharts);
drawCharts();

for (;;) {
  await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  if (!document.hidden) await refresh();
}
