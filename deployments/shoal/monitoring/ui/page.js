// Polls the status, and says so when what the page shows is no longer current.

import { write } from "./table.js";
import { show } from "./views.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const STALE_MS = 3500;
const TOKEN = "shoal-token";

const [summary, age, login, tables] = ["summary", "age", "login", "tables"].map((id) => document.getElementById(id));
let headline = "Connecting…";
let problem = "";
let shownAt = null;

// The token is kept until the tab is closed.
async function fetchStatus() {
  const token = sessionStorage.getItem(TOKEN);
  if (token && /[^ -~]/.test(token)) {
    login.hidden = false;
    throw new Error("That token was refused: it has characters that no token has, such as curly quotes.");
  }
  let response, answer;
  try {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    response = await fetch("/shoal/status", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    answer = await response.json();
  } catch (error) {
    if (response && !response.ok) throw new Error(`The status could not be read: HTTP ${response.status}.`);
    throw new Error(error instanceof TypeError ? "The server cannot be reached." : "The server is not answering.");
  }
  login.hidden = ![401, 403].includes(response.status);
  if (!login.hidden) throw new Error(token ? "That token was refused." : "This server needs a token.");
  if (!response.ok) throw new Error(`There is no status: ${answer.error}.`);
  return answer;
}

function showFreshness() {
  const ageMs = shownAt === null ? 0 : performance.now() - shownAt;
  const warning = problem || (ageMs > STALE_MS ? "The server is not answering." : "");
  write(summary, warning ? { tone: "bad", text: warning } : headline);
  write(age, warning && shownAt !== null ? { tone: "bad", text: `The figures are ${Math.round(ageMs / 1000)} s old.` } : "");
  tables.classList.toggle("stale", Boolean(warning));
}

async function poll() {
  try {
    headline = show(await fetchStatus());
    [problem, shownAt] = ["", performance.now()];
  } catch (error) {
    problem = error.message;
  }
  showFreshness();
  setTimeout(poll, POLL_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, document.getElementById("token").value.trim());
  login.reset();
});
setInterval(showFreshness, POLL_MS / 2);
poll();
