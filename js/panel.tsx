import { Findings } from "./findings";
import { useUniqueId } from "./hooks";
import { Inspector } from "./inspector";
import { Parameters } from "./parameters";
import { byId } from "./tree";
import type { Ask, View } from "./types";
import { WhatIf } from "./what-if";

export type Tab = "findings" | "inspector" | "parameters" | "what-if";
type Props = { view: View; ask: Ask; tab: Tab; setTab(tab: Tab): void; isLive: boolean };

export function Panel({ view, ask, tab, setTab, isLive }: Props) {
  const id = useUniqueId();
  const { summary, cursor, outcome } = view;
  const tabs: [Tab, string][] = [
    ["findings", summary.findings.length ? `Findings (${summary.findings.length + summary.moreFindings})` : "Findings"],
    ["inspector", "Inspector"],
    ["parameters", "Parameters"],
  ];
  if (outcome && (outcome.fixes.length || outcome.toggles.length || outcome.canUndo)) tabs.push(["what-if", "What if"]);
  const at = Math.max(
    0,
    tabs.findIndex(([name]) => name === tab),
  );
  const shown = tabs[at]?.[0];

  function onKeyDown(event: KeyboardEvent) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    const next = step && tabs[(at + step + tabs.length) % tabs.length];
    if (!next) return;
    setTab(next[0]);
    byId(event.currentTarget as Node, `${id}-${next[0]}`)?.focus();
  }
  return (
    <div class="gv-panel">
      <div role="tablist" onKeyDown={onKeyDown}>
        {tabs.map(([name, label]) => (
          <button
            type="button"
            role="tab"
            key={name}
            id={`${id}-${name}`}
            aria-selected={name === shown}
            aria-controls={id}
            tabIndex={name === shown ? 0 : -1}
            onClick={() => setTab(name)}
          >
            {label}
          </button>
        ))}
      </div>
      <div role="tabpanel" key={shown} id={id} aria-labelledby={`${id}-${shown}`}>
        {shown === "findings" && <Findings {...{ summary, cursor, ask }} />}
        {shown === "inspector" && <Inspector {...{ cursor, ask, isLive }} />}
        {shown === "parameters" && <Parameters {...{ summary, ask, isLive }} />}
        {shown === "what-if" && outcome && <WhatIf {...{ outcome, ask }} />}
      </div>
    </div>
  );
}
