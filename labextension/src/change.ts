import type { ServerConnection } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import { get, remove } from "./api";
import { Stream } from "./stream";

// The server says something at least every 40 seconds.
const SILENCE_MS = 90_000;
const BETWEEN_QUESTIONS_MS = 1000;
const MINUTE_MS = 60_000;

/** What the server's `change` routes send. gpu_spawner/lab/change.py makes it. */
export interface Standing {
  user: string;
  server: string;
  state: "none" | "waiting" | "held" | "switching";
  place: number | null;
  what: string | null;
  message: string | null;
  has_gpu: boolean;
  held_seconds: number | null;
  /** Until a whole minute by which a waiter's turn comes. Null where the hub cannot tell. */
  start_seconds: number | null;
  /** Null if the server cannot tell when its work has finished. */
  release: { is_on: boolean; problem: string | null } | null;
}

/** Follows what this server has and waits for. It listens while the page is hidden too. */
export class Change {
  /** With each message, and every second of a hold. */
  readonly changed = new Signal<this, void>(this);
  /** Null where nothing is offered: to a guest, outside a hub, and on a hub that cannot change a GPU. */
  standing: Standing | null = null;
  /** Why the last wait or change came to nothing. This page keeps it after the hub has forgotten it. */
  outcome: string | null = null;
  /** When the turn comes at the latest, in milliseconds on this page's clock. */
  turnBy: number | null = null;

  private heldUntil = 0;
  private askedAt = -Infinity;
  private isOutcomeSeen = false;
  private stream: Stream<Standing | null> | null = null;
  private timer = 0;

  constructor(private server: ServerConnection.ISettings) {
    window.addEventListener("focus", () => this.catchUp());
    document.addEventListener("visibilitychange", () => this.catchUp());
  }

  get secondsLeft(): number {
    return Math.max(0, Math.ceil((this.heldUntil - Date.now()) / 1000));
  }

  setListening(shouldListen: boolean): void {
    if (shouldListen) {
      this.stream ??= new Stream<Standing | null>(this.server, "change/stream", {
        received: (standing) => this.receive(standing),
        dropped: () => undefined,
        silenceMs: (last) => last && SILENCE_MS,
      });
    } else if (this.stream) {
      this.stream.close();
      this.stream = null;
      this.receive(null);
    }
  }

  dismissOutcome(): void {
    this.outcome = null;
    this.changed.emit();
  }

  /** The user may have joined the line in another tab, and the server asks the hub only rarely by itself. */
  private catchUp(): void {
    if (!this.standing || document.hidden || performance.now() < this.askedAt + BETWEEN_QUESTIONS_MS) return;
    this.askedAt = performance.now();
    get(this.server, "change").catch(() => undefined); // The answer comes to every page by its stream.
  }

  private receive(standing: Standing | null): void {
    const [before, now] = [outcomeIn(this.standing), outcomeIn(standing)];
    if (standing?.state !== "none") this.outcome = null;
    else if (now && now !== before) [this.outcome, this.isOutcomeSeen] = [now, false];
    if (now && !this.isOutcomeSeen && !document.hidden) {
      this.isOutcomeSeen = true;
      remove(this.server, "change/message").catch(() => undefined); // Then the next page shows it again.
    }
    this.standing = standing;
    this.heldUntil = Date.now() + 1000 * (standing?.held_seconds ?? 0);
    const seconds = standing?.state === "waiting" ? standing.start_seconds : null;
    this.turnBy = seconds === null ? null : MINUTE_MS * Math.round((Date.now() + 1000 * seconds) / MINUTE_MS);
    window.clearInterval(this.timer);
    if (standing?.state === "held") this.timer = window.setInterval(() => this.changed.emit(), 1000);
    this.changed.emit();
  }
}

function outcomeIn(standing: Standing | null): string | null {
  return standing?.state === "none" ? standing.message : null;
}
