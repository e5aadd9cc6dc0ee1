// The conversation, and the controls around it.

import { getModel, newSalt, newSeed, setKey } from "./client.js";
import { Comparison } from "./compare.js";
import { Reply, fromTemplate } from "./reply.js";

const RETRY_MS = 1000;
const FULL = 0.75; // Once the conversation takes this share of the context, old turns are dropped.

const byId = (id) => document.getElementById(id);
const [message, send, notice, unlock] = ["message", "send", "notice", "unlock"].map(byId);

let model = null;
let hasTemplate = true;
let salt = newSalt(); // The server keeps this conversation apart from everyone else's.
let turns = [];
let running = null; // The AbortController of the work under way.

// Waits until the server is ready, or asks for a key.
async function connect() {
  try {
    model = await getModel();
    byId("model").textContent = model.id;
    notice.textContent = "";
    send.disabled = false;
    showKeyForm(false);
  } catch (error) {
    if (error.status === 401) return showKeyForm(true);
    const text = error.status === 503 ? "The model is loading…" : `Waiting: ${error.message}.`;
    if (notice.textContent !== text) notice.textContent = text; // A screen reader says each change.
    setTimeout(connect, RETRY_MS);
  }
}

function showKeyForm(shown) {
  if (shown) notice.textContent = unlock.hidden ? "This server needs an API key." : "That key was refused.";
  unlock.hidden = !shown;
  byId("compose").hidden = shown;
  (shown ? byId("key") : message).focus();
}

function ask(question) {
  if (running || !model || !question.trim()) return false;
  const last = turns.findLast(({ reply }) => reply.content.text);
  const earlier = last && hasTemplate ? [...last.earlier, last] : []; // The turns that the model is to see.
  const turn = { question, earlier, element: fromTemplate("turn") };
  turn.element.querySelector(".question").textContent = question;
  turn.element.querySelector(".again").onclick = () => answer(turn, turn.reply);
  turn.element.querySelector(".compare").onclick = () => compare(turn);
  turns.push(turn);
  byId("turns").append(turn.element);
  answer(turn, last?.reply);
  return true;
}

// Writes a reply, in place of any that the turn has. The `previous` one tells how full the context is.
function answer(turn, previous) {
  const reply = (turn.reply = new Reply());
  turn.element.querySelector(".answer").replaceChildren(reply.element);
  turn.element.querySelector(".comparison")?.remove();
  notice.textContent = "";
  if (previous?.usage?.total_tokens > FULL * model.max_model_len) forgetOldest(turn);
  run(reply, async (signal) => {
    await write(turn, signal);
    if (reply.finishReason === "length") {
      const full = reply.usage.total_tokens >= model.max_model_len;
      reply.note = full ? "Cut short: the context is full." : "Cut short at the server's limit for a reply.";
    }
    return reply.content.text;
  });
}

// Asks again, in another way, if the model has no chat template or the conversation is too long.
async function write(turn, signal) {
  turn.body = { ...(hasTemplate ? { messages: messages(turn) } : { prompt: turn.question }), seed: newSeed() };
  try {
    await turn.reply.write({ ...turn.body, cache_salt: salt }, signal);
  } catch (error) {
    if (error.code === "no_chat_template") {
      hasTemplate = false;
      notice.textContent = "This model has no chat template, so it carries on from each message alone.";
    } else if (error.code === "context_length_exceeded" && turn.earlier.length) {
      forgetOldest(turn);
    } else {
      if (!turn.reply.tokens.length) notice.textContent = ""; // A refused turn changes nothing.
      throw error;
    }
    await write(turn, signal);
  }
}

function messages({ earlier, question }) {
  const pairs = earlier.flatMap(({ question, reply }) => [
    { role: "user", content: question },
    { role: "assistant", content: reply.content.text },
  ]);
  return [...pairs, { role: "user", content: question }];
}

// Drops half of the earlier turns at once, since the server must read again all that stay.
function forgetOldest(turn) {
  if (!turn.earlier.length) return;
  turn.earlier = turn.earlier.slice(Math.ceil(turn.earlier.length / 2));
  notice.textContent = "The context is full, so the model forgets the oldest turns.";
}

function compare(turn) {
  const comparison = new Comparison();
  turn.element.querySelector(".comparison")?.remove();
  turn.element.querySelector(".actions").before(comparison.element);
  run(comparison, (signal) => comparison.write(turn.body, signal));
}

// Does one piece of work, which Stop can end. It gives the text for a screen reader to say.
async function run(view, work) {
  const { signal } = (running = new AbortController());
  if (document.activeElement.closest("main")) send.focus(); // Its buttons are about to be hidden.
  document.body.classList.add("busy");
  send.textContent = "Stop";
  byId("spoken").textContent = "";
  following = true;
  try {
    byId("spoken").textContent = await work(signal);
  } catch (error) {
    byId("spoken").textContent = view.note = signal.aborted ? "Stopped." : `Failed: ${error.message}.`;
    if (error.status === 401) showKeyForm(true);
  } finally {
    running = null;
    document.body.classList.remove("busy");
    send.textContent = "Send";
  }
}

function submit() {
  if (ask(message.value)) message.value = "";
}

// The view follows the text as it grows, unless the reader has scrolled up.
const scroller = document.querySelector("main");
let following = true;
let lastTop = 0;
scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => {
  if (following && turns.length) scroller.scrollTop = scroller.scrollHeight;
}).observe(byId("turns"));

byId("compose").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else submit();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
unlock.onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  connect();
};
byId("new").onclick = () => {
  running?.abort();
  turns = [];
  salt = newSalt();
  byId("turns").replaceChildren();
  notice.textContent = "";
  message.focus();
};
for (const example of byId("examples").children) example.onclick = () => ask(example.textContent);

connect();
