import type { Sample } from "./sample";

const KEPT_SECONDS = 15 * 60;
const SERIES = ["utilization_percent", "memory_used_bytes", "temperature_celsius", "power_watts"] as const;

export type SeriesKey = (typeof SERIES)[number];
export type Series = (number | null)[];

/** As the `history` route gives it: every series is as long as `time`. */
export interface History {
  time: number[];
  gpus: Record<string, Record<SeriesKey, Series> | undefined>;
}

export const NO_HISTORY: History = { time: [], gpus: {} };

/** A new history, with the sample at its end and without what has grown too old. */
export function extended(history: History, sample: Sample): History {
  // A chart needs rising times, even after the server's clock was set back.
  const isKept = history.time.map((moment) => moment >= sample.time - KEPT_SECONDS && moment < sample.time);
  const kept = <T>(column: T[]) => column.filter((_, index) => isKept[index]);
  const gpus: History["gpus"] = {};
  for (const id of new Set([...Object.keys(history.gpus), ...sample.gpus.map((gpu) => gpu.id)])) {
    const device = sample.gpus.find((gpu) => gpu.id === id);
    const entries = SERIES.map((key) => {
      const before = history.gpus[id]?.[key] ?? history.time.map(() => null);
      return [key, [...kept(before), device?.[key] ?? null]];
    });
    gpus[id] = Object.fromEntries(entries) as Record<SeriesKey, Series>;
  }
  return { time: [...kept(history.time), sample.time], gpus };
}
