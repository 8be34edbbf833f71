import { useRef, useState } from "preact/hooks";
import { Graph } from "./graph";
import { Header } from "./header";
import { useDark, useSeconds, useSource } from "./hooks";
import { Panel, type Tab } from "./panel";
import { focused } from "./tree";
import type { Ask, Box, Request, Source, Summary, View } from "./types";

const RERUNS = ["try", "toggle", "undo", "reset"];

export function App({ source }: { source: Source }) {
  const { view, ask: send, pending, error, revision } = useSource(source);
  const [tab, setTab] = useState(() => firstTab(view));
  const root = useRef<HTMLElement>(null);
  // The widget keeps its height, so that opening a box does not move the notebook.
  const firstHeight = useRef(view.stage.height).current;
  const dark = useDark();
  const seconds = useSeconds(pending);
  // Counts the requests after which the graph should bring the selection into view, and not keep its place.
  const [jumps, setJumps] = useState(0);

  const ask: Ask = async (request) => {
    const hadFocus = root.current?.contains(focused(root.current));
    const focusGraph = () => root.current?.querySelector<HTMLElement>(".gv-canvas")?.focus({ preventScroll: true });
    if (request.do === "reveal" && focused(root.current)?.matches(".gv-search input")) focusGraph();
    const fixes = source.view().outcome?.fixes.length;
    const reply = await send(request);
    if (reply.error) return reply;
    const isOtherCode = fixes !== source.view().outcome?.fixes.length;
    if (isOtherCode || ["highlight", "reveal", "choose", "refold"].includes(request.do)) setJumps((count) => count + 1);
    if (!source.isLive && ["open", "close"].includes(request.do)) setJumps((count) => count + 1);
    if (request.do === "highlight") setTab("findings");
    if (request.do === "reveal") setTab("inspector");
    if (RERUNS.includes(request.do)) setTab(source.view().outcome?.isChanged ? "what-if" : "findings");
    // The button that was pressed may be gone now, and the keyboard must not fall back to the notebook.
    requestAnimationFrame(() => {
      if (hadFocus && document.activeElement === document.body) focusGraph();
    });
    return reply;
  };

  function select(box: Box) {
    const finding = box.finding ?? null;
    if (finding !== null && finding !== view.cursor.highlighted) return void ask({ do: "highlight", finding });
    setTab(finding !== null && box.key !== view.cursor.selected ? "findings" : "inspector");
    void ask({ do: "select", key: box.key });
  }

  function startSearch() {
    const field = root.current?.querySelector<HTMLInputElement>(".gv-search input");
    field?.focus();
    field?.select();
  }

  /** Hands the keyboard back: to the cell, whose commands then work again, or to the page. */
  function leave() {
    const element = focused(root.current);
    if (element instanceof HTMLElement) element.blur();
    root.current?.closest<HTMLElement>(".jp-Cell")?.focus({ preventScroll: true });
  }

  function onKeyDown(event: KeyboardEvent) {
    // Plain keys would be the notebook's commands: "a" adds a cell, and "dd" deletes this one. Ctrl+S still saves.
    if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
    event.stopPropagation();
    if (event.key === "Escape") return leave();
    if (event.target instanceof HTMLInputElement && event.target.type !== "checkbox") return;
    if (event.key === "/") startSearch();
    else if (event.key === "z" && view.outcome?.canUndo) void ask({ do: "undo" });
    else return;
    event.preventDefault();
  }

  const notice = error ?? view.stage.problem;
  return (
    <section
      ref={root}
      class={`gv-root${dark ? " gv-dark" : ""}`}
      aria-label="Gradient flow"
      aria-busy={Boolean(pending)}
      data-revision={revision}
      onKeyDown={onKeyDown}
    >
      <Header summary={view.summary} isLive={source.isLive} {...{ ask, dark }} />
      {notice && (
        <p class="gv-notice" role="alert">
          {notice}
        </p>
      )}
      <div class="gv-body" style={{ "--gv-height": `${firstHeight}px` }}>
        <Graph {...{ view, ask, select, jumps }} isLive={source.isLive}>
          <p class="gv-progress" role="status">
            {pending && progress(pending, seconds)}
          </p>
        </Graph>
        <Panel {...{ view, ask, tab, setTab }} isLive={source.isLive} />
      </div>
      <ul class="gv-legend" aria-label="Legend">
        {view.stage.legend.map(([words, markup]) => (
          <li key={words}>
            <svg width="32" height="20" aria-hidden="true" dangerouslySetInnerHTML={{ __html: markup }} />
            {words}
          </li>
        ))}
      </ul>
      {view.summary.runUp && <RunUp {...view.summary.runUp} />}
    </section>
  );
}

function firstTab({ summary, outcome }: View): Tab {
  if (outcome?.fixes.length) return "what-if";
  return summary.status === "ok" ? "parameters" : "findings";
}

function RunUp({ picture, width, height }: NonNullable<Summary["runUp"]>) {
  return (
    <details class="gv-run-up" open>
      <summary>Run-up</summary>
      <svg
        viewBox={`0 0 ${width} ${height}`}
        width={width}
        role="img"
        aria-label="Gradient norm by layer and step, with the loss and each layer's change"
        dangerouslySetInnerHTML={{ __html: picture }}
      />
    </details>
  );
}

function progress(request: Request, seconds: number): string {
  const clock = seconds ? ` ${seconds} s` : "";
  if (request.do === "try") return `Running the patched code…${clock}`;
  if (RERUNS.includes(request.do)) return `Rerunning the backward pass…${clock}`;
  if (request.do === "export") return `Exporting…${clock}`;
  return seconds ? `Waiting for the kernel…${clock}${seconds > 5 ? ". Is it busy, or was it restarted?" : ""}` : "";
}
