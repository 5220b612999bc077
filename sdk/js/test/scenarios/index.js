// Every scenario. Each has:
//   name     the outcome, in words
//   peer     the server that it talks to
//   run      (connect, address) => what the client observed
//   expect   what `run` must give
//   saw      what the peer must report, if that matters
//   workerd  where workerd differs: `why`, and its own `expect` or `saw`

import { endings } from "./endings.js";
import { plain } from "./plain.js";
import { secure } from "./secure.js";

export const scenarios = [...plain, ...endings, ...secure];
