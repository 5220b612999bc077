// Numbers and times in words. The units are those that filters and the configuration take.

const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @type {(value: number, base: number, units: string[]) => string} */
function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= base;
  return figures.format(value) + units[unit];
}

/** @param {number} value */
export const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);

/** @param {number} value */
export const bitRate = (value) => scaled(value, 1000, [" bit/s", " kbit/s", " Mbit/s", " Gbit/s"]);

/** @param {number} value */
export const compact = (value) => scaled(value, 1000, ["", "k", "M", "G"]);

/** @param {number} value */
export const count = (value) => (value < 1e6 ? whole.format(value) : compact(value));

/** @param {number} value */
export const perSecond = (value) => `${compact(Math.round(value * 100) / 100)}/s`;

/** @param {number} fraction */
export const percent = (fraction) => `${figures.format(Math.round(fraction * 1000) / 10)}%`;

/** @type {(value: number, one: string, many?: string) => string} */
export const plural = (value, one, many = `${one}s`) =>
  `${count(value)} ${Math.round(value) === 1 ? one : many}`;

/** @param {number} ms */
export function duration(ms) {
  if (ms < 999.5) return `${figures.format(Math.round(ms * 100) / 100)} ms`;
  if (ms < 60e3) return `${figures.format(ms / 1e3)} s`;
  if (ms < 3600e3) return `${figures.format(ms / 60e3)} min`;
  if (ms < 2 * 86400e3) return `${figures.format(ms / 3600e3)} h`;
  return `${figures.format(ms / 86400e3)} d`;
}

/** @type {(options: Intl.DateTimeFormatOptions) => (time: number) => string} */
const local = (options) => new Intl.DateTimeFormat("en", { hourCycle: "h23", ...options }).format;

export const second = local({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const minute = local({ hour: "2-digit", minute: "2-digit" });
export const day = local({ month: "short", day: "numeric" });

/** The time of day, with the date unless that is today. @param {number} time */
export const moment = (time) =>
  day(time) === day(Date.now()) ? second(time) : `${day(time)} ${minute(time)}`;
