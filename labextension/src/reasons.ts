import type { TranslationBundle } from "@jupyterlab/translation";

import { Command } from "./context";

/** What a page says and offers for one reason to stop a server. */
export interface Reason {
  /** A sentence before the stop, and one after it. */
  before: string;
  after: string;
  /** A sentence that names the end time, for as long as there is no warning. */
  until?: (time: string) => string;
  /** Whether the hub starts the server again by itself. */
  restarts?: boolean;
  /** What the user can do to prevent it. */
  remedy?: { label: string; command: string };
  /** Whether typing prevents it too. */
  endsWithTyping?: boolean;
}

/** `name` is the hub's word. A hub may be newer than this page, and name a reason that is not listed here. */
export function reasonOf(trans: TranslationBundle, name: string | null): Reason {
  const extend = { label: trans.__("Extend"), command: Command.extend };
  // With the time, `before` must fit into a notification: it has room for 66 characters.
  const reasons: Record<string, Reason | undefined> = {
    idle: {
      before: trans.__("Your GPU is idle."),
      after: trans.__("Its GPU was idle, and has been given back."),
      remedy: { label: trans.__("Keep my GPU"), command: Command.keep },
      endsWithTyping: true,
    },
    finished: {
      before: trans.__("Your work has finished, so the GPU goes back."),
      after: trans.__("Its work had finished, and its GPU has been given back."),
      remedy: { label: trans.__("Keep my GPU"), command: Command.callOff },
    },
    time_limit: {
      before: trans.__("Your time with this GPU is running out."),
      after: trans.__("Its time was over, and its GPU has been given back."),
      remedy: extend,
    },
    booking: {
      before: trans.__("This GPU is booked for others."),
      after: trans.__("Its GPU was booked for others."),
      until: (time) => trans.__("Your server runs until %1, when its GPU is booked for others.", time),
      remedy: extend,
    },
    booking_over: {
      before: trans.__("Your group's booking is ending."),
      after: trans.__("Your group's booking has ended."),
      until: (time) => trans.__("Your server runs until %1, when your group's booking ends.", time),
    },
    waiter: {
      before: trans.__("It is someone else's turn for this GPU."),
      after: trans.__("Its GPU has gone to someone whose turn had come."),
      until: (time) => trans.__("Your server runs until %1, when it is someone else's turn.", time),
      remedy: extend,
    },
    owner: {
      before: trans.__("Your GPU's owners need it back, so you will wait in line."),
      after: trans.__("Its GPU's owners needed it. It starts again without a GPU, and you wait in line."),
      until: (time) => trans.__("Your server runs until %1, when the GPU goes back to its owners.", time),
      restarts: true,
    },
    hours: {
      before: trans.__("Your GPU hours for this week are running out."),
      after: trans.__("Your GPU hours for this week are used up."),
      until: (time) => trans.__("Your server runs until %1, when the week's GPU hours are used up.", time),
    },
    budget: {
      before: trans.__("This month's budget for GPUs is running out."),
      after: trans.__("This month's budget for GPUs is used up."),
      until: (time) => trans.__("Your server runs until %1, when the month's budget is used up.", time),
    },
  };
  return (
    reasons[name ?? ""] ?? {
      before: trans.__("The hub is taking your GPU back."),
      after: trans.__("Its GPU has been given back."),
    }
  );
}
