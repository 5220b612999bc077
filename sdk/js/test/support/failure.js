// Checks what holds for every error: its type, its prefix, and that no secret is anywhere in it.

import assert from "node:assert/strict";
import { inspect } from "node:util";
import { SocketError } from "farspan";

/** Returns the error with which `action` throws or rejects. Every test secret holds "s3cret". */
export async function failure(action) {
  const error = await (async () => action())().then(
    () => assert.fail("it did not fail"),
    (error) => error,
  );
  assert.ok(error instanceof SocketError && error instanceof TypeError, inspect(error));
  assert.match(error.message, /^SocketError: /);
  assert.doesNotMatch(inspect(error, { depth: null, showHidden: true }), /s3cret|Y2k6czNjcmV0/);
  return error;
}
