// Parses the proxy's URL and credentials. No error quotes the URL or keeps it as a cause.

import { parseAddress, type Endpoint } from "./address.js";
import { SocketError } from "./error.js";

export interface ProxyServer {
  readonly endpoint: Endpoint;
  readonly tls: boolean;
  /** The value of `Proxy-Authorization`. */
  readonly authorization: string | undefined;
  /** Each form of the secret that the proxy could quote back. */
  readonly secrets: readonly string[];
}

export function parseProxy(text: string, fallbackSecret = ""): ProxyServer {
  const { endpoint, tls, user, password } = parseUrl(text);
  const secret = password || fallbackSecret;
  if (user !== "") {
    // RFC 7617, section 2: the first colon ends the user.
    if (user.includes(":")) throw new SocketError("the proxy's user must not hold a colon");
    const token = Buffer.from(`${user}:${secret}`).toString("base64");
    const secrets = [token, secret].filter(Boolean);
    return { endpoint, tls, authorization: `Basic ${token}`, secrets };
  }
  if (secret === "") return { endpoint, tls, authorization: undefined, secrets: [] };
  if (!/^[!-~]+$/.test(secret)) {
    throw new SocketError(
      "a proxy secret without a user must be printable ASCII, with no space or line break",
    );
  }
  return { endpoint, tls, authorization: `Bearer ${secret}`, secrets: [secret] };
}

function parseUrl(text: string) {
  try {
    const url = new URL(text);
    const tls = url.protocol === "https:";
    // An unescaped "/", "?" or "#" in a secret would turn the start of it into the port.
    const bare = url.pathname === "/" && url.search === "" && url.hash === "";
    if (bare && (tls || url.protocol === "http:")) {
      const port = url.port === "" ? (tls ? 443 : 80) : Number(url.port);
      return {
        endpoint: parseAddress({ hostname: url.hostname, port }),
        tls,
        user: decodeURIComponent(url.username),
        password: decodeURIComponent(url.password),
      };
    }
  } catch {
    // The parser's error holds its input.
  }
  throw new SocketError(
    "proxy (FARSPAN_PROXY) must be http:// or https://, then [user[:secret]@]host[:port], " +
      "with the user and the secret percent-encoded",
  );
}
