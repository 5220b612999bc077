// What scenarios are written with. Like them, it uses only what Node.js and workerd share.

/** Twice what `BUFFERS` allows, so that it cannot all be on its way at once. */
export const BULK = 96 << 20;
/** Above what the kernel's buffers hold on two hops. */
export const BUFFERS = 48 << 20;

export const bytes = (text) => new TextEncoder().encode(text);

export const fate = (promise) =>
  promise.then(
    () => "resolved",
    () => "rejected",
  );

export function attempt(action) {
  try {
    action();
    return "returned";
  } catch (error) {
    return error instanceof TypeError ? "TypeError" : "another error";
  }
}

export async function send(socket, text) {
  const writer = socket.writable.getWriter();
  try {
    await writer.write(bytes(text));
  } finally {
    writer.releaseLock();
  }
}

/** Reads until `enough` is content, or else to the end. */
export async function receive(socket, enough = () => false) {
  const reader = socket.readable.getReader();
  let text = "";
  while (!enough(text)) {
    const { value, done } = await reader.read();
    if (done) break;
    text += new TextDecoder().decode(value);
  }
  reader.releaseLock();
  return text;
}

export const receiveLine = (socket) => receive(socket, (text) => text.endsWith("\n"));

export async function ask(socket, line) {
  await send(socket, line);
  return receiveLine(socket);
}

/** Gives an unchecked sender the turns it needs to run far ahead, without a clock. */
export async function dawdle(socket) {
  for (let turn = 0; turn < 300; turn++) await ask(socket, "?\n");
  return ask(socket, "?\n");
}
