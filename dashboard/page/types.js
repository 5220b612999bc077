// The shapes of the node's JSON, as far as the page reads them.

/**
 * @typedef {object} Counts
 * @property {number} flows
 * @property {number} bytes_up
 * @property {number} bytes_down
 * @property {Record<string, number>} ended
 * @property {Record<string, number>} dropped
 * @property {number} would_refuse
 */

/** @typedef {{target: string, flows: number, up: boolean, backup: boolean, connect_ms: number?}} Target */
/** @typedef {{node: string, ports: string, state: string, address: string?, error: string?}} Claim */

/**
 * @typedef {object} ServiceFacts
 * @property {string} name
 * @property {string} kind
 * @property {string[]} listen
 * @property {string[]} protocols
 * @property {string} state
 * @property {string?} error
 * @property {Target[]} targets
 * @property {Claim[]} claims
 * @property {number?} certificate_expires In seconds since 1970.
 * @property {{responses: Record<string, number>}?} [http] Of a site, by `1xx` to `5xx`.
 */

/** @typedef {ServiceFacts & Counts} Service */

/**
 * @typedef {object} Pool
 * @property {string} target
 * @property {string} database
 * @property {string} user
 * @property {number} size
 * @property {number} busy With those that are pinned.
 * @property {number} pinned
 * @property {number} idle
 * @property {number} waiting
 * @property {number} transactions
 * @property {number} waits
 * @property {number} waited_us
 * @property {number} timeouts
 */

/** @typedef {{target: string, database: string, hits: number, misses: number, invalidations: number, bytes: number}} Cache */

/**
 * @typedef {object} Status
 * @property {string} node
 * @property {string} version
 * @property {number} pid
 * @property {number} flows
 * @property {{used: number, limit: number}} memory
 * @property {Service[]} services
 * @property {Counts} exit
 * @property {{flows: number}[]} draining
 * @property {{error: string?}} records
 * @property {{pools: Pool[], caches: Cache[]}} postgres
 */

/**
 * @typedef {object} Peer
 * @property {string} name
 * @property {boolean} up
 * @property {string?} transport
 * @property {number?} rtt_ms
 * @property {number?} loss From 0 to 1, on the first trunk of the path.
 * @property {string?} last_error
 * @property {string[]} path From this node to that one.
 */

/** @typedef {{from: string, to: string, cost_ms: number}} Link */
/** @typedef {{node: string, nodes: Peer[], links: Link[]}} Mesh */

/**
 * @typedef {object} Flow
 * @property {string} start
 * @property {string} [ended_at]
 * @property {number} duration_ms
 * @property {string} node
 * @property {string} service
 * @property {string} protocol
 * @property {string?} client
 * @property {string?} target
 * @property {string?} sni
 * @property {string?} user
 * @property {string?} [method] These four are of a request to a site.
 * @property {string?} [host]
 * @property {string?} [url_path]
 * @property {number?} [status]
 * @property {number} bytes_up
 * @property {number} bytes_down
 * @property {string} end
 * @property {string?} error
 * @property {number} weight
 */

/**
 * A ban has no service and no stage.
 * @typedef {object} Rule
 * @property {string} id
 * @property {string} node
 * @property {string?} service
 * @property {string?} stage
 * @property {Record<string, string | number>} signature
 * @property {string} why
 * @property {boolean} enforced
 * @property {number} matched
 * @property {string} expires
 */

/** @typedef {{feature: string, usual: number, now: number}} Move */
/** @typedef {{score: number, threshold: number, alert: boolean, moved: Move[]}} Anomaly */
/** @typedef {{name: string, overloaded: boolean, enforced_rules: number, watched_rules: number, anomaly: Anomaly?}} Guarded */
/** @typedef {{file: string, prefixes: number, bad_lines: number, warnings: string[], error: string?}} BlockList */
/** @typedef {{interfaces: {name: string, attached: boolean, error: string?}[], dropped: Record<string, number>}} Xdp */

/**
 * @typedef {object} Shield
 * @property {string} mode
 * @property {BlockList[]} lists
 * @property {number} listed
 * @property {string?} bans_error
 * @property {Guarded[]} services
 * @property {Xdp} xdp
 * @property {Record<string, string>} unheard Why, by node.
 */

/** @typedef {{estimate: number, lower: number, upper: number}} Estimate */

/**
 * A row of a grouped query. It has only the fields that the query named.
 * @typedef {{count: Estimate, sum: Estimate, time: string, client: string?, service: string, end: string}} Group
 */

/**
 * @template Row
 * @typedef {{rows: Row[], resolution: number, warnings: string[], searched_since: string?, complete_since: string?}} Answer
 */

export {};
