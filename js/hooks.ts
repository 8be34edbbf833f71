import { useCallback, useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Ask, Reply, Request, Source } from "./types";

/** An id prefix that differs between widgets, each of which has its own Preact root and copy of this module. */
export function useUniqueId(): string {
  return useMemo(() => `gv-${Math.random().toString(36).slice(2)}`, []);
}

/** Sends requests one at a time and in order, so that quick clicks end in the state that slow ones would. */
export function useSource(source: Source) {
  const [view, setView] = useState(source.view);
  const [pending, setPending] = useState<Request[]>([]);
  const [error, setError] = useState<string | null>(null);
  const [revision, setRevision] = useState(0);
  const last = useRef<Promise<unknown>>(Promise.resolve());
  useLayoutEffect(() => source.watch(() => setView(source.view())), [source]);

  const ask: Ask = useCallback(
    (request) => {
      setPending((requests) => [...requests, request]);
      const turn = last.current
        .then(() => source.ask(request))
        .catch((failure): Reply => ({ error: String(failure) }))
        .then((reply) => {
          setView(source.view());
          setError(reply.error ?? null);
          setPending((requests) => requests.slice(1));
          setRevision((count) => count + 1);
          return reply;
        });
      last.current = turn;
      return turn;
    },
    [source],
  );
  return { view, ask, pending: pending[0], error, revision };
}

/** Whole seconds since `subject` became what it is; 0 while there is none. */
export function useSeconds(subject: unknown): number {
  const [seconds, setSeconds] = useState(0);
  useEffect(() => {
    setSeconds(0);
    if (!subject) return;
    const timer = setInterval(() => setSeconds((count) => count + 1), 1000);
    return () => clearInterval(timer);
  }, [subject]);
  return seconds;
}

/** Follows the theme of JupyterLab, VS Code, Colab or marimo, and elsewhere the system's. */
export function useDark(): boolean {
  const system = useMemo(() => matchMedia("(prefers-color-scheme: dark)"), []);
  const read = useCallback(() => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    if (jpThemeLight) return jpThemeLight === "false";
    if (vscodeThemeKind) return !vscodeThemeKind.includes("light");
    const theme = document.documentElement.getAttribute("theme") ?? document.body.dataset.theme;
    return theme ? theme === "dark" : system.matches;
  }, [system]);
  const [dark, setDark] = useState(read);
  useEffect(() => {
    const update = () => setDark(read());
    const observer = new MutationObserver(update);
    observer.observe(document.body, { attributes: true });
    observer.observe(document.documentElement, { attributes: true });
    system.addEventListener("change", update);
    return () => {
      observer.disconnect();
      system.removeEventListener("change", update);
    };
  }, [read, system]);
  return dark;
}
