// The entry point in a notebook.
import { render } from "preact";
import { App } from "./app";
import type { Reply, Source, View } from "./types";

/** The part of anywidget's model that is used here. */
interface Model {
  get<Name extends keyof View>(name: Name): View[Name];
  get(name: "still"): string;
  on(event: string, listener: (...values: never[]) => void): void;
  off(event: string, listener: (...values: never[]) => void): void;
  send(message: unknown): void;
}

function kernelSource(model: Model): Source {
  const waiting = new Map<string, (reply: Reply) => void>();
  // Several views of one widget all hear each reply.
  const prefix = Math.random().toString(36).slice(2);
  let sent = 0;
  const answered = (message: Reply & { ticket: string }, buffers: DataView<ArrayBuffer>[] = []) => {
    waiting.get(message.ticket)?.({ ...message, file: buffers[0] });
    waiting.delete(message.ticket);
  };
  return {
    isLive: true,
    view: () => ({
      summary: model.get("summary"),
      stage: model.get("stage"),
      cursor: model.get("cursor"),
      trial: model.get("trial"),
    }),
    watch(changed) {
      model.on("change", changed);
      model.on("msg:custom", answered);
      return () => {
        model.off("change", changed);
        model.off("msg:custom", answered);
      };
    },
    ask: (request) =>
      new Promise((resolve) => {
        const ticket = `${prefix}-${sent++}`;
        waiting.set(ticket, resolve);
        model.send({ ticket, request });
      }),
  };
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }) {
    const still = `.${CSS.escape(model.get("still"))}`;
    el.style.width = "100%";
    render(
      <>
        <style>{`${still}, .jp-OutputArea-child:has(${still}) { display: none !important; }`}</style>
        <App source={kernelSource(model)} />
      </>,
      el,
    );
    return () => render(null, el);
  },
};
