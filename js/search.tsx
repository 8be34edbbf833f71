import { useEffect, useRef, useState } from "preact/hooks";
import { useUniqueId } from "./hooks";
import { byId } from "./tree";
import type { Ask, Found, Hit } from "./types";

export function Search({ ask }: { ask: Ask }) {
  const [found, setFound] = useState<Found | null>(null);
  const hits = found && (found.hits ?? []);
  const [active, setActive] = useState(0);
  const box = useRef<HTMLDivElement>(null);
  const timer = useRef(0);
  const wanted = useRef("");
  const id = useUniqueId();
  useEffect(() => byId(box.current, `${id}-${active}`)?.scrollIntoView({ block: "nearest" }), [id, active]);

  async function find(query: string): Promise<Hit[]> {
    const reply = await ask({ do: "search", query });
    if (wanted.current === query) {
      setFound(reply);
      setActive(0);
    }
    return reply.hits ?? [];
  }
  function type(query: string) {
    clearTimeout(timer.current);
    wanted.current = query.trim();
    setFound(null);
    if (wanted.current) timer.current = setTimeout(() => find(wanted.current), 150);
  }
  function go(hit: Hit | undefined) {
    if (!hit) return;
    type("");
    void ask({ do: "reveal", node: hit.node, layer: hit.layer });
  }
  async function onKeyDown(event: KeyboardEvent) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && hits?.length) {
      event.preventDefault();
      setActive((active + step + hits.length) % hits.length);
    } else if (event.key === "Escape" && hits) {
      event.stopPropagation();
      type("");
    } else if (event.key === "Enter") {
      clearTimeout(timer.current);
      wanted.current = (event.target as HTMLInputElement).value.trim();
      go(hits ? hits[active] : (await find(wanted.current))[0]);
    }
  }
  return (
    <div ref={box} class="gv-search">
      <input
        type="text"
        role="combobox"
        placeholder="Find op, layer, line"
        aria-label="Find an op, layer, parameter, function or line"
        aria-expanded={hits !== null}
        aria-controls={id}
        aria-activedescendant={hits?.length ? `${id}-${active}` : undefined}
        spellcheck={false}
        onInput={(event) => type(event.currentTarget.value)}
        onBlur={() => type("")}
        onKeyDown={onKeyDown}
      />
      {hits && (
        <div
          class="gv-menu"
          role="listbox"
          id={id}
          aria-label="Matches"
          onMouseDown={(event) => event.preventDefault()}
        >
          {hits.map((hit, at) => (
            <button
              type="button"
              role="option"
              tabIndex={-1}
              key={at}
              id={`${id}-${at}`}
              aria-selected={at === active}
              onClick={() => go(hit)}
            >
              <code>{hit.name}</code>{" "}
              <small class="gv-faint">
                {[hit.kind, hit.times > 1 && `×${hit.times}`, hit.place, hit.where].filter(Boolean).join(" · ")}
              </small>
            </button>
          ))}
          {hits.length === 0 && <p class="gv-faint">Nothing matches.</p>}
          {Boolean(found?.more) && <p class="gv-faint gv-more">{found?.more} more: type more of the name.</p>}
          {Boolean(found?.unsearched) && <p class="gv-faint">A saved page finds only what its pictures hold.</p>}
        </div>
      )}
    </div>
  );
}
