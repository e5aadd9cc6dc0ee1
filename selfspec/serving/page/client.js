// Talks to the server. Paths are relative, so that a proxy may put the page under a prefix.

const headers = { "Content-Type": "application/json" };

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export function setKey(key) {
  const bytes = new TextEncoder().encode(key); // A header cannot hold other characters.
  headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
}

// `crypto.randomUUID` is missing from a page that comes over plain HTTP.
export const newSalt = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const newSeed = () => crypto.getRandomValues(new Uint32Array(1))[0];

async function request(path, options) {
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new ApiError("the server cannot be reached");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
  throw new ApiError(error?.message ?? `the server answered ${response.status}`, response.status, error?.code);
}

export async function getModel() {
  const response = await request("v1/models");
  return (await response.json()).data[0];
}

// Yields a reply's events, each with the time at which it came. `body` has `messages` or a `prompt`.
export async function* stream(body, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true }, return_drafts: true };
  const response = await request(body.messages ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    body: JSON.stringify({ ...body, ...streaming }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("the connection was lost");
    const time = performance.now();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      yield { ...event, time };
    }
  }
}
