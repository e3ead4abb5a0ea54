// Optional browser-side behaviour for our outputs. This script exchanges no messages with the kernel.

const METADATA_KEY = "agsdk";
const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";
// Each continuation of a long table repeats the header and the first row, which only style.css hides.
const REPEATED_ROWS_PATTERN = /(ag-continuation'><div[^>]*><table[^>]*>)\s*<thead>.*?<\/thead>.*?<\/tr>/gs;
const KERNEL_ENDED_MESSAGE = "stopped, because the kernel ended";
// The stylesheet in saved notebooks shows the insert buttons only under this class, so its name must not change.
const CONNECTED_CLASS = "ag-has-page";
const MAX_SCROLL_STEPS = 500;
const OUTLINE_MILLISECONDS = 2000;

/** Return whether `panel` shows the notebook of `context`. */
function isPanelForContext(context, panel) {
  if (!panel) return false;
  const tab = document.querySelector(`.lm-TabBar-tab[data-id="${panel.id}"]`);
  if (!tab) return true; // Notebook 7 has a single notebook and no tab bar.
  const tooltipPath = tab.title.match(/\n.*?: (.*)/)?.[1];
  return [context.path, context.localPath].includes(tooltipPath);
}

/** Scroll the cell at `index` into view, and outline it briefly. */
async function revealCell(panel, index) {
  const getDistance = (node) => Math.abs(node.dataset.windowedListIndex - index);
  // A windowed notebook renders only the cells near the viewport, so scroll to the nearest until the cell appears.
  for (let step = 0; step < MAX_SCROLL_STEPS; step++) {
    await new Promise(requestAnimationFrame);
    const nodes = [...panel.querySelectorAll(".jp-Cell")].filter((node) => node.offsetParent);
    const [nearest] = nodes.sort((first, second) => getDistance(first) - getDistance(second));
    if (!nearest) return;
    nearest.scrollIntoView({ block: getDistance(nearest) ? "center" : "nearest" });
    if (getDistance(nearest)) continue;
    const outline = "2px solid var(--jp-warn-color1, #f57c00)";
    nearest.animate({ outline: [outline, outline], outlineOffset: ["-2px", "-2px"] }, OUTLINE_MILLISECONDS);
    return;
  }
}

/** Show the buttons that insert a code block as a new cell or scroll to a cell, and handle their clicks. */
function enableCellButtons(context, signal) {
  const notebook = context.model.sharedModel;
  const insertedCellIds = new Set();
  const markPanels = () => {
    for (const panel of document.querySelectorAll(`.jp-NotebookPanel:not(.${CONNECTED_CLASS})`)) {
      if (isPanelForContext(context, panel)) panel.classList.add(CONNECTED_CLASS);
    }
  };
  const insertCell = (button) => {
    let index = Number(button.closest(".jp-Cell").dataset.windowedListIndex) + 1;
    const source = button.value + button.parentNode.nextElementSibling.textContent.trimEnd();
    notebook.undoManager?.stopCapturing();
    while (insertedCellIds.has(notebook.cells[index]?.id)) index++;
    insertedCellIds.add(notebook.insertCell(index, { cell_type: "code", source, metadata: { trusted: true } }).id);
    return index;
  };
  const handleClick = ({ target, detail: clickCount }) => {
    if (!target.matches?.(".ag-insert, .ag-reveal") || clickCount > 1) return;
    const panel = target.closest(".jp-NotebookPanel");
    if (!isPanelForContext(context, panel)) return;
    const index = target.matches(".ag-insert")
      ? insertCell(target)
      : notebook.cells.findIndex((cell) => cell.id === target.value);
    if (index >= 0) revealCell(panel, index);
  };
  markPanels();
  document.addEventListener("focusin", markPanels, { signal });
  document.addEventListener("click", handleClick, { signal });
}

/** Reopen a <details> element that the user opened whenever it is rendered again, as when an answer ends. */
function keepDetailsOpen(signal) {
  const openKeys = new Set();
  const observer = new MutationObserver(() => {
    for (const key of openKeys) {
      for (const details of document.querySelectorAll(`[data-fold="${CSS.escape(key)}"]`)) {
        if (!details.open) details.open = true;
      }
    }
  });
  const handleClick = ({ target }) => {
    const details = target.closest?.("[data-fold] > summary")?.parentNode;
    if (!details) return;
    if (details.open) openKeys.delete(details.dataset.fold);
    else openKeys.add(details.dataset.fold);
    if (openKeys.size) observer.observe(document.body, { childList: true, subtree: true });
    else observer.disconnect();
  };
  document.addEventListener("click", handleClick, { signal, capture: true });
  signal.addEventListener("abort", () => observer.disconnect());
}

/** Send the keys that are pressed anywhere in a labelling form to its input, and not to Jupyter's command mode. */
function redirectLabelFormKeys(signal) {
  const focusInput = (target) =>
    target.closest?.(".ag-label-form")?.querySelector("textarea").focus({ preventScroll: true });
  const handleClick = ({ target }) => getSelection().isCollapsed && focusInput(target);
  const handleKey = (event) => {
    const isCharacter = /^\S$/u.test(event.key) && !event.ctrlKey && !event.metaKey;
    if (!isCharacter || !event.target.matches?.(".ag-label-form :not(textarea)")) return;
    event.stopPropagation();
    focusInput(event.target);
  };
  document.addEventListener("click", handleClick, { signal });
  window.addEventListener("keydown", handleKey, { signal, capture: true });
}

/**
 * Stop Notebook 7 from collapsing a streaming answer into a scroll box, which it does unless `scrolled` is set.
 * The cell's widget deletes `scrolled: false` as soon as it is written, so `getMetadata` defaults to false instead.
 */
function disableOutputScrolling(context) {
  for (const cell of context.model.cells) {
    const lastOutput = cell.outputs?.length && cell.outputs.get(cell.outputs.length - 1);
    if (lastOutput?.metadata?.[METADATA_KEY]?.part !== "live" || Object.hasOwn(cell, "getMetadata")) continue;
    const getStoredMetadata = cell.getMetadata.bind(cell);
    cell.getMetadata = (key) => (key === "scrolled" ? (getStoredMetadata(key) ?? false) : getStoredMetadata(key));
  }
}

/** Concatenate the HTML of the widgets under `modelId` that have `className` or an ancestor with `className`. */
function collectHtml(states, modelId, className, hasMatchingAncestor = false) {
  const state = states[modelId.replace("IPY_MODEL_", "")]?.state ?? {};
  const isMatch = hasMatchingAncestor || state._dom_classes?.includes(className);
  const childHtml = (state.children ?? []).map((child) => collectHtml(states, child, className, isMatch)).join("");
  return isMatch ? (state.value ?? "") + childHtml : childHtml;
}

/**
 * Blank our widget outputs, and copy an unfinished answer into the two static outputs above its widget.
 * A kernel that has ended can do neither.
 */
function replaceWidgetOutputs(context, manager) {
  let states;
  for (const { outputs } of context.model.cells) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const { data, metadata } = outputs.get(index);
      const view = data[WIDGET_MIME_TYPE];
      if (!(view && metadata[METADATA_KEY])) continue;
      const setOutput = (outputIndex, markup, text) =>
        outputs.get(outputIndex).setData({ data: { "text/markdown": markup, "text/plain": text } });
      const answerIndex = index - 2;
      const footerIndex = index - 1;
      const isUnfinished =
        metadata[METADATA_KEY].part === "live" && !outputs.get(footerIndex).metadata[METADATA_KEY].turn;
      states ??= manager.get_state_sync().state;
      if (isUnfinished && view.model_id in states) {
        const html = collectHtml(states, view.model_id, "ag-stream").replace(REPEATED_ROWS_PATTERN, "$1<tbody>");
        const text = new DOMParser().parseFromString(html, "text/html").body.textContent;
        const footerHtml = `<div style="color:#888;font-size:12px">${KERNEL_ENDED_MESSAGE}</div>`;
        setOutput(answerIndex, `<div>${html.replaceAll("\n", " ")}</div>`, text);
        setOutput(footerIndex, footerHtml, KERNEL_ENDED_MESSAGE);
      }
      outputs.set(index, { output_type: "display_data", data: { "text/plain": "" }, metadata });
    }
  }
}

function initialize({ model }) {
  const manager = model.widget_manager;
  const context = manager?.context;
  if (!context?.sessionContext || !context.model?.sharedModel || context.agsdk) return;

  // The listeners are installed once per notebook and last until it closes, across kernel restarts.
  const controller = new AbortController();
  context.agsdk = controller;
  context.disposed.connect(() => controller.abort());
  enableCellButtons(context, controller.signal);
  keepDetailsOpen(controller.signal);
  redirectLabelFormKeys(controller.signal);
  if (document.body.dataset.notebook) {
    disableOutputScrolling(context);
    context.model.contentChanged.connect(() => disableOutputScrolling(context));
  }
  context.sessionContext.statusChanged.connect((_, status) => {
    if (["restarting", "autorestarting", "terminating", "dead"].includes(status)) {
      replaceWidgetOutputs(context, manager);
    }
  });
}

export default { initialize };
