import type { ServerConnection } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import { get, hasStatus } from "./api";
import { Stream } from "./stream";

// A watched server says something after each of its reports, which are at most 30 seconds apart.
const SILENCE_MS = 75_000;
// A repeated warning differs from the first by how late each arrives. A larger difference is a new time.
export const DELAY_MS = 5000;
// What the hub answers in place of a server that is not running.
const NOT_RUNNING = 424;
// Until the warning, the time left is shown in minutes.
const SLOW_TICK_MS = 10_000;

/** What the server's `warning` route sends. */
interface Message {
  server_id: string;
  is_watched: boolean;
  stop: { reason: string; seconds: number; has_begun: boolean } | null;
  end: { reason: string | null; seconds: number; max_duration: number | null } | null;
}

export interface Stop {
  phase: "announced" | "begun" | "done";
  /** Null if the server ended before its time, so for some other reason. */
  reason: string | null;
  /** In milliseconds, on this page's clock. */
  at: number;
}

/** When the server's time with its GPU is over. It is known long before the warning. */
export interface End {
  reason: string | null;
  /** In milliseconds, on this page's clock. */
  at: number;
  /** The longest that an extension may ask for, in seconds. */
  maxDuration: number | null;
}

/** Follows this server's end time, and the hub's warning of a stop. It listens while the page is hidden too. */
export class StopWarning {
  /** With each message about either, and every second of a countdown. A browser slows the seconds in a hidden page. */
  readonly changed = new Signal<this, void>(this);
  /** The server has given the warning, or repeated it. */
  readonly heard = new Signal<this, void>(this);
  /** Another server now answers at this address. */
  readonly replaced = new Signal<this, void>(this);
  stop: Stop | null = null;
  end: End | null = null;
  isConnected = false;
  /** Whether the hub takes this server's reports. */
  isWatched = false;

  private serverId: string | null = null;
  private stream: Stream<Message> | null = null;
  private timer = 0;
  private tickMs = 0;

  constructor(private server: ServerConnection.ISettings) {}

  get secondsLeft(): number {
    return secondsUntil(this.stop?.at ?? 0);
  }

  setListening(shouldListen: boolean): void {
    if (shouldListen) {
      this.stream ??= new Stream<Message>(this.server, "warning", {
        received: (message) => this.receive(message),
        dropped: () => void this.lookForServer(),
        silenceMs: (last) => (last && !last.is_watched ? null : SILENCE_MS),
      });
    } else {
      this.stream?.close();
      this.stream = null;
    }
  }

  private receive({ server_id, is_watched, stop, end }: Message): void {
    const isReplaced = this.serverId !== null && this.serverId !== server_id;
    [this.serverId, this.isWatched, this.isConnected] = [server_id, is_watched, true];
    if (isReplaced) {
      this.set(null, null);
      this.replaced.emit();
    }
    const before = this.stop?.phase === "announced" && !stop?.has_begun ? this.stop.at : undefined;
    this.set(
      stop && {
        phase: stop.has_begun ? "begun" : "announced",
        reason: stop.reason,
        at: timeIn(stop.seconds, before),
      },
      end && { reason: end.reason, at: timeIn(end.seconds, this.end?.at), maxDuration: end.max_duration },
    );
    if (stop) this.heard.emit();
  }

  /** A lost connection may be the stop, or only the network. */
  private async lookForServer(): Promise<void> {
    const { end, stop } = this;
    this.isConnected = false;
    const due = stop ?? end;
    if (!due || stop?.phase === "done") return;
    const isGone =
      stop?.phase === "begun" ||
      (await get(this.server, "gpus?fresh=false").then(
        () => false,
        (error: unknown) => hasStatus(error, NOT_RUNNING),
      ));
    if (!isGone || this.stop !== stop || this.end !== end) return;
    // The hub stops a server at its end time by its own clock, which can be a moment before this page's.
    const isDue = due.at < Date.now() + DELAY_MS;
    this.set(stop || isDue ? { phase: "done", reason: isDue ? due.reason : null, at: due.at } : null, null);
  }

  private set(stop: Stop | null, end: End | null): void {
    if (!stop && !end && !this.stop && !this.end) return;
    [this.stop, this.end] = [stop, end];
    const tickMs = stop ? 1000 : end ? SLOW_TICK_MS : 0;
    if (tickMs !== this.tickMs) {
      window.clearInterval(this.timer);
      if (tickMs) this.timer = window.setInterval(() => this.changed.emit(), tickMs);
      this.tickMs = tickMs;
    }
    this.changed.emit();
  }
}

export function secondsUntil(at: number): number {
  return Math.max(0, Math.ceil((at - Date.now()) / 1000));
}

function timeIn(seconds: number, before = -Infinity): number {
  const at = Date.now() + 1000 * seconds;
  return Math.abs(at - before) < DELAY_MS ? before : at;
}
