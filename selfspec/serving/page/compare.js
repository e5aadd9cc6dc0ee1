// Runs one request with guessing on and then off, and compares the texts and the speeds.

import { newSalt } from "./client.js";
import { Reply, fromTemplate } from "./reply.js";

export class Comparison {
  element = fromTemplate("comparison");

  async write(body, signal) {
    const [on, off] = [new Reply(), new Reply()];
    const sides = this.element.querySelectorAll(".side");
    sides[0].append(on.element);
    sides[1].append(off.element);
    // Under a salt that it has seen, the server would guess from its earlier reply.
    await on.write({ ...body, draft: "auto", cache_salt: newSalt() }, signal);
    await off.write({ ...body, draft: "none", cache_salt: newSalt() }, signal);
    const fastest = Math.max(on.speed, off.speed);
    [on, off].forEach(({ speed }, side) => sides[side].style.setProperty("--share", speed / fastest || 0));
    return (this.note = verdict(on, off));
  }

  set note(text) {
    this.element.querySelector(".verdict").textContent = text;
  }
}

function verdict(on, off) {
  if (on.raw !== off.raw) {
    return "The two texts differ. That can happen on a GPU, or if the server samples with --rule rejection.";
  }
  const same = "The two texts are identical";
  if (!on.guessed) return `${same}, and nothing was guessed.`;
  if (!on.speed || !off.speed) return `${same}, but too short to time.`;
  const speeds = `${on.speed.toFixed(1)} tokens/s against ${off.speed.toFixed(1)}`;
  return `${same}. Guessing gave ${speeds}, or ${(on.speed / off.speed).toFixed(2)} times the speed.`;
}
