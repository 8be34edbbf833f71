import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { Camera, HEADING } from "./camera";
import { useUniqueId } from "./hooks";
import { byId, focused } from "./tree";
import type { Ask, Box, Stage, View } from "./types";

const KEYS =
  "Up and Down move, Right or Enter opens, Left closes, T toggles, Z undoes, plus and minus zoom, 0 fits, Shift and an arrow pans, slash searches, Escape leaves.";
const PANS: Record<string, [number, number]> = {
  ArrowUp: [0, 80],
  ArrowDown: [0, -80],
  ArrowLeft: [80, 0],
  ArrowRight: [-80, 0],
};

type Props = {
  view: View;
  ask: Ask;
  select(box: Box): void;
  jumps: number;
  isLive: boolean;
  children: ComponentChildren;
};

/** The kernel's picture, under a layer of clear boxes that take the mouse and speak to screen readers. */
export function Graph({ view: { stage, cursor, summary }, ask, select, jumps, isLive, children }: Props) {
  const canvas = useRef<HTMLDivElement>(null);
  const world = useRef<HTMLDivElement>(null);
  const camera = useRef<Camera | null>(null);
  const id = useUniqueId();
  // Shown at once, while the kernel is still being told.
  const [wished, setWished] = useState<string | null>(null);
  const selected = find(stage, wished) ?? find(stage, cursor.selected);
  const latest = useRef({ stage, selected });
  const anchor = useRef<Box | undefined>(undefined);

  useLayoutEffect(() => {
    if (!canvas.current || !world.current) return;
    const made = new Camera(canvas.current, world.current);
    camera.current = made;
    const observer = new ResizeObserver(() => {
      const { stage, selected } = latest.current;
      if (made.isUntouched) made.frame(stage, selected);
      else if (selected && canvas.current?.clientWidth) made.include(selected);
    });
    observer.observe(canvas.current);
    return () => observer.disconnect();
  }, []);

  useLayoutEffect(() => {
    const old = latest.current;
    latest.current = { stage, selected };
    if (old.stage.markup === stage.markup) return;
    const [before, now] = [anchor.current ?? old.selected, find(stage, cursor.selected)];
    anchor.current = undefined;
    setWished(null);
    if (before && now) camera.current?.keep(before, now);
  }, [stage, selected, cursor.selected]);

  useLayoutEffect(() => {
    setWished(null);
    if (jumps) camera.current?.frame(latest.current.stage, find(latest.current.stage, cursor.selected));
  }, [jumps]);

  // However a box came to be selected or was moved, it is brought into view: in the canvas, and for the keyboard in the page.
  const isFirst = useRef(true);
  useLayoutEffect(() => {
    if (selected && !isFirst.current) {
      camera.current?.include(selected);
      if (focused(canvas.current) === canvas.current) {
        byId(canvas.current, `${id}-${selected.key}`)?.scrollIntoView({ block: "nearest", inline: "nearest" });
      }
    }
    isFirst.current = false;
  }, [selected?.key, stage.markup, jumps]);

  function choose(box: Box | undefined) {
    if (!box) return;
    setWished(box.key);
    select(box);
  }
  function fold(box: Box | undefined) {
    if (!box || box.isOpen === null) return;
    anchor.current = box;
    void ask({ do: box.isOpen ? "close" : "open", key: box.key });
  }
  function flip(box: Box) {
    const offer = cursor.switches[box.key] ?? (box.key === cursor.selected ? cursor.offers[0]?.id : undefined);
    if (offer === undefined) return choose(box);
    setWished(box.key);
    if (box.key !== cursor.selected) void ask({ do: "select", key: box.key });
    void ask({ do: "toggle", offer, on: null });
  }
  const fit = () => camera.current?.frame(stage, selected, 0.03);

  function onKeyDown(event: KeyboardEvent) {
    const at = selected ? stage.boxes.indexOf(selected) : -1;
    const actions: Record<string, () => void> = {
      ArrowDown: () => choose(stage.boxes[at + 1]),
      ArrowUp: () => choose(stage.boxes[at - 1]),
      Home: () => choose(stage.boxes[0]),
      End: () => choose(stage.boxes.at(-1)),
      ArrowRight: () => (selected?.isOpen ? choose(stage.boxes[at + 1]) : fold(selected)),
      ArrowLeft: () => (selected?.isOpen ? fold(selected) : choose(find(stage, selected?.frame))),
      Enter: () => fold(selected),
      t: () => selected && flip(selected),
      "+": () => camera.current?.scale(1.25),
      "=": () => camera.current?.scale(1.25),
      "-": () => camera.current?.scale(0.8),
      "0": fit,
    };
    const pan = event.shiftKey ? PANS[event.key] : undefined;
    const action = pan ? () => camera.current?.pan(...pan) : actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
    event.preventDefault();
    action();
  }

  // One listener serves all boxes; the keyboard reaches the same actions through the tree.
  function onClick(event: MouseEvent) {
    const target = event.target as HTMLElement;
    const box = find(stage, target.closest<HTMLElement>("[data-key]")?.dataset.key);
    canvas.current?.focus({ preventScroll: true });
    if (!box) return;
    if (target.matches(".gv-switch")) flip(box);
    else if (target.matches(".gv-opener")) event.detail < 2 && fold(box);
    else if (event.detail === 2) fold(box);
    else choose(box);
  }

  return (
    <div class="gv-graph">
      <div
        ref={canvas}
        class="gv-canvas"
        role="tree"
        tabIndex={0}
        aria-label={`Graph, in the order of execution. ${KEYS}`}
        aria-activedescendant={selected && `${id}-${selected.key}`}
        {...{ onKeyDown, onClick }}
      >
        <div ref={world} class="gv-world">
          <svg
            width={stage.width}
            height={stage.height}
            aria-hidden="true"
            dangerouslySetInnerHTML={{ __html: stage.markup }}
          />
          {stage.boxes.map((box) => (
            // biome-ignore lint/a11y/useFocusableInteractive: the tree keeps the focus and names its active item
            <div
              key={box.key}
              id={`${id}-${box.key}`}
              data-key={box.key}
              data-finding={box.finding ?? undefined}
              class="gv-box"
              role="treeitem"
              aria-label={box.label}
              aria-level={level(stage, box)}
              aria-expanded={box.isOpen ?? undefined}
              aria-selected={box === selected}
              style={{
                left: `${box.x}px`,
                top: `${box.y}px`,
                width: `${box.width}px`,
                height: `${box.isOpen ? HEADING : box.height}px`,
              }}
            >
              {box.isOpen !== null && <span class="gv-opener" title={box.isOpen ? "Close" : "Open"} />}
              {box.key in cursor.switches && (
                <span class="gv-switch" title={box.blocks ? "Let the gradient through" : "Stop the gradient"} />
              )}
            </div>
          ))}
        </div>
        {stage.boxes.length === 0 && <p class="gv-empty">No op ran.</p>}
      </div>
      {children}
      <div class="gv-controls">
        <button
          type="button"
          aria-label="Zoom out"
          title="Zoom out (Ctrl + wheel)"
          onClick={() => camera.current?.scale(0.8)}
        >
          −
        </button>
        <button
          type="button"
          aria-label="Zoom in"
          title="Zoom in (Ctrl + wheel)"
          onClick={() => camera.current?.scale(1.25)}
        >
          +
        </button>
        <button type="button" title="Show the whole graph" onClick={fit}>
          Fit
        </button>
        <button type="button" title="Fold back to the first view" onClick={() => ask({ do: "refold" })}>
          Refold
        </button>
        {isLive && (
          <label title="Also show constants, shape arithmetic and branches that do not feed the loss">
            <input
              type="checkbox"
              checked={summary.everything}
              onChange={(event) =>
                ask({ do: "choose", backward: summary.pass, everything: event.currentTarget.checked })
              }
            />
            Hidden ops
          </label>
        )}
      </div>
    </div>
  );
}

function find(stage: Stage, key: string | null | undefined): Box | undefined {
  return stage.boxes.find((box) => box.key === key);
}

function level(stage: Stage, box: Box): number {
  let depth = 1;
  for (let outer = find(stage, box.frame); outer; outer = find(stage, outer.frame)) depth++;
  return depth;
}
