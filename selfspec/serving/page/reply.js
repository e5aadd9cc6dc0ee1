// One reply: streams it, marks each token by what guessed it, and times it.

import { stream } from "./client.js";

const SOURCES = new Map([
  ["lookup", "recalled from earlier text"],
  ["early-exit", "guessed by the model's first layers"],
  ["layer-skip", "guessed with some layers skipped"],
  ["low-bit", "guessed by a rough copy of the model"],
  ["mtp", "guessed by the model's look-ahead layer"],
  ["grammar", "implied by the required format"],
  [null, "not guessed"],
]);

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

const describe = (source) => SOURCES.get(source) ?? `guessed by ${source}`;

function marked(text, source) {
  const span = document.createElement("span");
  span.textContent = text;
  if (source) span.dataset.source = source;
  return span;
}

// The reasoning or the content. Each is a stretch of the raw text, which also has marks such as <think>.
class Passage {
  text = "";
  #start = -1;
  #drawn = 0;

  constructor(element) {
    this.element = element;
  }

  // `start` is where the text lies in the raw text, or -1 if it is not there.
  draw(tokens, start) {
    if (start !== this.#start || start < 0) {
      this.element.replaceChildren(start < 0 ? this.text : "");
      this.#drawn = 0;
    }
    this.#start = start;
    if (start < 0) return;
    for (const { end, source } of tokens.filter(({ end }) => end > start + this.#drawn)) {
      const piece = this.text.slice(this.#drawn, end - start);
      if (!piece) continue;
      this.element.appendChild(marked(piece, source)).title = describe(source);
      this.#drawn += piece.length;
    }
  }
}

export class Reply {
  element = fromTemplate("reply");
  reasoning = new Passage(this.#part(".reasoning"));
  content = new Passage(this.#part(".content"));
  raw = "";
  tokens = []; // Each has its source, the end of its text in `raw`, and the time at which it came.
  usage = null;
  finishReason = null;
  #frame = null;

  async write(body, signal) {
    this.element.ariaBusy = "true";
    try {
      for await (const event of stream(body, signal)) {
        this.#take(event);
        this.#frame ??= requestAnimationFrame(() => this.#draw());
      }
    } finally {
      this.#draw();
      this.element.ariaBusy = "false";
    }
  }

  // In tokens a second. The first to come waited for the prompt to be read, and do not count.
  get speed() {
    const start = this.tokens[0]?.time;
    const timed = this.tokens.filter(({ time }) => time > start);
    return timed.length ? (1000 * timed.length) / (timed.at(-1).time - start) : null;
  }

  get guessed() {
    return this.tokens.filter(({ source }) => source).length;
  }

  set note(text) {
    this.#part(".note").textContent = text;
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #take({ choices, usage, time }) {
    this.usage = usage ?? this.usage;
    for (const { delta, text, drafts, finish_reason } of choices) {
      this.reasoning.text += delta?.reasoning_content ?? "";
      this.content.text += delta?.content ?? text ?? "";
      this.finishReason = finish_reason ?? this.finishReason;
      for (const token of drafts ?? []) {
        this.raw += token.text;
        this.tokens.push({ source: token.source, end: this.raw.length, time });
      }
    }
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const { raw, tokens, reasoning, content, speed } = this;
    const start = raw.lastIndexOf(content.text);
    content.draw(tokens, start);
    reasoning.draw(tokens, raw.slice(0, start).lastIndexOf(reasoning.text));
    this.#part("details").hidden = !reasoning.text;
    if (!tokens.length) return;
    const share = Math.round((100 * this.guessed) / tokens.length);
    this.#part(".speed").textContent = speed ? `${speed.toFixed(1)} tokens/s` : "";
    this.#part(".count").textContent = `${tokens.length} token${tokens.length > 1 ? "s" : ""}, ${share}% guessed`;
    if (this.guessed) this.#drawLegend();
  }

  #drawLegend() {
    const counts = new Map([...SOURCES.keys()].map((source) => [source, 0]));
    for (const { source } of this.tokens) counts.set(source, (counts.get(source) ?? 0) + 1);
    const items = [...counts].filter(([, count]) => count).map(([source, count]) => {
      const item = document.createElement("li");
      item.append(marked(`${count} ${describe(source)}`, source));
      return item;
    });
    this.#part(".legend").replaceChildren(...items);
  }
}
