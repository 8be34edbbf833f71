// marimo puts a widget into a shadow tree, where the document sees neither its elements nor its focus.

function treeOf(node: Node | null): Document | ShadowRoot {
  const root = node?.getRootNode();
  return root instanceof ShadowRoot ? root : document;
}

/** The element that has the keyboard, among those in the same tree as `near`. */
export function focused(near: Node | null): Element | null {
  return treeOf(near).activeElement;
}

export function byId(near: Node | null, id: string): HTMLElement | null {
  return treeOf(near).getElementById(id);
}
