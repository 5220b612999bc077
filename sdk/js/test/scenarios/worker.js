// The worker that runs one scenario for each request.

import { connect } from "cloudflare:sockets";
import { scenarios } from "./index.js";

export default {
  async fetch(request) {
    const { name, address } = await request.json();
    try {
      const scenario = scenarios.find((scenario) => scenario.name === name);
      return Response.json(await scenario.run(connect, address));
    } catch (error) {
      return new Response(String(error?.stack ?? error), { status: 500 });
    }
  },
};
