// The one error type that callers see. No message or field of it holds a secret.

/** A proxy's answer to a CONNECT that it did not carry out. */
export interface ProxyRefusal {
  /** The HTTP status, such as 502. */
  readonly status: number;
  /** The node that refused, from `Proxy-Status`. */
  readonly node?: string;
  /** The error type of RFC 9209, section 2.3, such as `connection_refused`. */
  readonly error?: string;
  /** The proxy's own explanation. */
  readonly details?: string;
}

/** Why a socket could not be made, could not open, or broke. */
export class SocketError extends TypeError {
  override readonly name = "SocketError";
  /** The code of the system or of TLS, such as `ECONNRESET`, if there is one. */
  readonly code: string | undefined;
  /** What the proxy answered, if it refused. */
  readonly proxy: ProxyRefusal | undefined;

  constructor(
    message: string,
    options: { cause?: unknown; code?: string; proxy?: ProxyRefusal } = {},
  ) {
    super(`SocketError: ${message}`, options);
    this.code = options.code;
    this.proxy = options.proxy;
  }
}

/** @internal Says what failed, unless a step closer to the failure has said so. */
export function explain(what: string, cause: unknown): SocketError {
  if (cause instanceof SocketError) return cause;
  // A name with several addresses fails with one error for each, and no message of its own.
  const errors: unknown[] = cause instanceof AggregateError ? cause.errors : [cause];
  const why = errors.map((error) => (error instanceof Error ? error.message.trim() : "unknown"));
  return new SocketError(`${what}: ${why.join(", ")}`, { cause, code: codeOf(cause) });
}

/** @internal */
export function codeOf(error: unknown): string | undefined {
  const code = error instanceof Error && "code" in error ? error.code : undefined;
  return typeof code === "string" ? code : undefined;
}
