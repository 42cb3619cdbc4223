import type { TranslationBundle } from "@jupyterlab/translation";

import type { Device } from "./sample";

const MIB = 2 ** 20;
const GIB = 2 ** 30;
const DAY_MS = 86_400_000;
// Times reach a page as rounded seconds from now, so a booking's 10:00 can arrive as 9:59:59.9.
const EARLY_MS = 1000;

export function bytes(trans: TranslationBundle, count: number): string {
  return count < GIB
    ? trans.__("%1 MiB", Math.round(count / MIB))
    : trans.__("%1 GiB", (count / GIB).toFixed(1));
}

export function bytesOf(trans: TranslationBundle, used: number, total: number | null): string {
  if (total === null) return bytes(trans, used);
  return trans.__("%1 / %2 GiB", (used / GIB).toFixed(1), (total / GIB).toFixed(1));
}

export function percent(value: number): string {
  return `${Math.round(value)}%`;
}

export function minutesAndSeconds(seconds: number): string {
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}

/** Such as "1 h 20 min", rounded up to the minute. From two days on, it has days and whole hours. */
export function lengthOfTime(trans: TranslationBundle, seconds: number): string {
  const total = Math.ceil(seconds / 60);
  const [hours, minutes] = [Math.floor(total / 60), total % 60];
  if (hours >= 48) {
    const days = Math.floor(hours / 24);
    return hours % 24 ? trans.__("%1 d %2 h", days, hours % 24) : trans.__("%1 d", days);
  }
  if (!hours) return trans.__("%1 min", minutes);
  return minutes ? trans.__("%1 h %2 min", hours, minutes) : trans.__("%1 h", hours);
}

export function timeOfDay(at: number): string {
  return new Date(at + EARLY_MS).toLocaleTimeString([], { timeStyle: "short" });
}

/** The time of day. It has the weekday unless that is today, and the date where a weekday could mislead. */
export function dayAndTime(at: number): string {
  const date = new Date(at + EARLY_MS);
  if (date.toDateString() === new Date().toDateString()) return timeOfDay(at);
  const isFar = at - Date.now() > 5 * DAY_MS;
  const day = date.toLocaleDateString([], {
    weekday: "short",
    ...(isFar && { month: "short", day: "numeric" }),
  });
  return `${day} ${timeOfDay(at)}`;
}

/** Keeps the end, because that is where long names differ. */
export function shortened(text: string, length: number): string {
  return text.length > length ? `…${text.slice(1 - length)}` : text;
}

/** `what` is the hub's, such as "1 H100 GPU" or "2 A100 GPUs". */
export function readyWords(trans: TranslationBundle, what: string | null): string {
  if (what && !what.startsWith("1 ")) return trans.__("Your %1 are ready", what);
  return trans.__("Your %1 is ready", what?.slice(2).replace(/ GPU$/, "") ?? trans.__("GPU"));
}

/** "GPU 0", or "GPUs 0, 3". */
export function places(trans: TranslationBundle, devices: Device[]): string {
  const indexes = [...new Set(devices.map((device) => device.index))];
  return trans._n("GPU %2", "GPUs %2", indexes.length, indexes.join(", "));
}

export function throttling(trans: TranslationBundle, reasons: string[]): string {
  const words: Record<string, string | undefined> = {
    application_clocks: trans.__("a clock limit that an administrator set"),
    power_cap: trans.__("its power limit"),
    hardware_slowdown: trans.__("the hardware's protection against heat or power draw"),
    sync_boost: trans.__("keeping pace with other GPUs"),
    thermal: trans.__("high temperature"),
    power_brake: trans.__("the power supply's brake signal"),
    display_clock: trans.__("the display's clock setting"),
  };
  const causes = reasons.map((reason) => words[reason] ?? trans.__("a cause that the driver does not name"));
  return trans.__(
    "Slowed by %1.",
    causes.reduce((a, b) => trans.__("%1 and %2", a, b)),
  );
}
