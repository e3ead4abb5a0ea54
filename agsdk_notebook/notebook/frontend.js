// Reads and writes the open notebook on behalf of frontend.py. Kernel messages are data, and are never evaluated.
//
// From the kernel: { clientId, command, requestId?, ...options }. A command without requestId gets no reply.
// To the kernel: { type: "announce", clientId, path }, and { type: "reply", clientId, requestId, isLast } with one
// chunk of the JSON reply as its buffer.

const METADATA_KEY = "agsdk";
// Jupyter Server closes the WebSocket on a message of 10 MB, so replies are sent in chunks.
const CHUNK_BYTES = 2 ** 20;
const SOURCE_PREFIX_LENGTH = 4000;
const IMAGE_MIME_TYPES = ["image/png", "image/jpeg", "image/gif"];
const WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json";
const BLANK_DATA = { "text/plain": "" };
const POLL_MILLISECONDS = 50;

// Unlike an animation frame, a timeout also occurs in a background tab.
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Return whether either of the two outputs that the live `widget` hides is not yet rendered in its final form. */
function hidesUnrenderedOutput(widget) {
  const footer = widget.closest(".jp-OutputArea-child")?.previousElementSibling;
  return [footer, footer?.previousElementSibling].some((output) =>
    output?.querySelector(".jp-RenderedMarkdown:empty, .ag-draft, .ag-saved"),
  );
}

/** Replace each output of `cell` that shows one of our widgets with the result of `replace`, unless that is falsy. */
function replaceWidgetOutputs(cell, replace) {
  for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
    const { data, metadata } = cell.outputs.get(index);
    const newData = metadata[METADATA_KEY] && data[WIDGET_MIME_TYPE] && replace(data);
    if (newData) cell.outputs.set(index, { output_type: "display_data", data: newData, metadata });
  }
}

/** Return a code cell's outputs, or the images pasted into a Markdown cell as outputs. */
function readOutputs(cell) {
  const bundles = Object.values(cell?.sharedModel.attachments ?? {});
  return cell?.outputs?.toJSON() ?? bundles.map((data) => ({ output_type: "display_data", data }));
}

/** Return a copy of `output` whose images are empty strings. */
function stripImages(output) {
  if (!output.data) return output;
  const entries = Object.entries(output.data).map(([mimeType, value]) => [
    mimeType,
    IMAGE_MIME_TYPES.includes(mimeType) ? "" : value,
  ]);
  return { ...output, data: Object.fromEntries(entries) };
}

/** Serialize an output's data and text for comparison, ignoring its metadata and key order. */
function serializeContent({ data, text }) {
  const sortKeys = (_, value) =>
    value?.constructor === Object ? Object.fromEntries(Object.entries(value).sort()) : value;
  return JSON.stringify([data, text], sortKeys);
}

/** Apply `change` to `target` as one undo step, separate from the user's preceding and following edits. */
function applyAsUndoStep(target, change) {
  target.undoManager?.stopCapturing();
  target.transact(change);
  target.undoManager?.stopCapturing();
}

function createCommands(manager) {
  const { context } = manager;
  const notebook = context.model.sharedModel;
  const findCellIndex = (id) => notebook.cells.findIndex((cell) => cell.id === id);
  const getCellModel = (index) => (index < 0 ? undefined : context.model.cells.get(index));

  return {
    /**
     * Return the cells, with a placeholder for any outputs.
     * Unless `includeSources`, a code cell has only a prefix of its source, and other cells have none.
     */
    getCells({ includeSources }) {
      return notebook.cells.map((cell, index) => {
        const prefixLength = cell.cell_type === "code" ? SOURCE_PREFIX_LENGTH : 0;
        return {
          id: cell.id,
          cell_type: cell.cell_type,
          source: includeSources ? cell.getSource() : cell.getSource().slice(0, prefixLength),
          metadata: { [METADATA_KEY]: cell.getMetadata(METADATA_KEY) },
          outputs: getCellModel(index).outputs?.length ? [{ output_type: "stream", text: "" }] : [],
        };
      });
    },

    getOutputs({ ids, includeImages }) {
      const outputLists = ids.map((id) => readOutputs(getCellModel(findCellIndex(id))));
      return includeImages ? outputLists : outputLists.map((outputs) => outputs.map(stripImages));
    },

    /** Resolve when the live widget with `className` can be removed with no visible change. */
    async waitForStaticOutputs({ className }) {
      do await sleep(POLL_MILLISECONDS);
      while ([...document.getElementsByClassName(className)].some(hidesUnrenderedOutput));
    },

    /** Resolve when the widgets with `modelIds` have no views. */
    async waitForRemoval({ modelIds }) {
      const models = await Promise.all(
        modelIds.filter((id) => manager.has_model(id)).map((id) => manager.get_model(id)),
      );
      while (models.some((model) => Object.keys(model.views ?? {}).length)) await sleep(POLL_MILLISECONDS);
    },

    /** Create the models in `states` that this tab lacks or failed to create. Resolve when all accept updates. */
    async restoreWidgets({ states }) {
      await sleep(0); // Do not interleave with the widget manager's own restoration.
      const createdIds = new Set();
      const restoreModel = async ([id, state]) => {
        const model = manager.has_model(id) ? await manager.get_model(id) : undefined;
        if (model && model.get("_view_name") !== "ErrorWidgetView") return;
        createdIds.add(id);
        const options = {
          model_id: id,
          model_name: state._model_name,
          model_module: state._model_module,
          model_module_version: state._model_module_version,
          comm: model?.comm ?? (await manager._create_comm(manager.comm_target_name, id)),
        };
        await manager.new_model(options, state);
      };
      await Promise.allSettled(Object.entries(states).map(restoreModel));
      for (const cell of context.model.cells) {
        replaceWidgetOutputs(cell, (data) => createdIds.has(data[WIDGET_MIME_TYPE].model_id) && data);
      }
    },

    isOutputEmpty({ id }) {
      return getCellModel(findCellIndex(id))?.outputs?.length === 0;
    },

    /** Set a cell's source. Return false if the cell is missing or its source is not `expectedSource`. */
    setSource({ id, expectedSource, source }) {
      const cell = notebook.cells[findCellIndex(id)];
      if (cell?.getSource() !== expectedSource) return false;
      applyAsUndoStep(cell, () => cell.setSource(source));
      return true;
    },

    /** Insert `cell` unless its id is already present. Return false if there is no cell `afterId`. */
    insertCell({ afterId, cell }) {
      const anchorIndex = findCellIndex(afterId);
      if (anchorIndex < 0) return false;
      if (findCellIndex(cell.id) < 0) applyAsUndoStep(notebook, () => notebook.insertCell(anchorIndex + 1, cell));
      return true;
    },

    /**
     * Set the outputs of an execution whose messages this tab ignores.
     * With `source`, also restore the source, and recreate a missing cell below the last of `idsAbove`.
     * A running cell is left unchanged unless `isOwnExecution`, which says that this tab started the execution.
     */
    setOutputs({ id, outputs, source, idsAbove, isOwnExecution }) {
      if (source && findCellIndex(id) < 0) {
        const index = Math.max(-1, ...idsAbove.map(findCellIndex)) + 1;
        notebook.insertCell(index, { id, cell_type: "code", source, metadata: {} });
      }
      const cell = getCellModel(findCellIndex(id));
      if (!cell?.outputs || (cell.executionState === "running" && !isOwnExecution)) return;
      if (source && cell.sharedModel.getSource() !== source) cell.sharedModel.setSource(source);
      // Untrusted outputs from the file must not become trusted together with the kernel's outputs.
      if (!cell.trusted || cell.outputs.length > outputs.length) cell.outputs.clear();
      cell.trusted = true;
      outputs.forEach((output, index) => {
        const oldOutput = index < cell.outputs.length && cell.outputs.get(index).toJSON();
        if (!oldOutput) cell.outputs.add(output);
        else if (serializeContent(oldOutput) !== serializeContent(output)) cell.outputs.set(index, output);
      });
    },

    /**
     * Replace the cell `id` of each change with its `cells`, atomically. Return false if any source is not
     * `expectedSource`. The new cells are trusted only if all the replaced cells were.
     */
    replaceCells({ changes }) {
      // `notebook.cells` is stale inside a transaction, so find the indices first and apply them in descending order.
      const indexedChanges = changes.map((change) => ({ ...change, index: findCellIndex(change.id) }));
      if (indexedChanges.some(({ index, expectedSource }) => notebook.cells[index]?.getSource() !== expectedSource)) {
        return false;
      }
      const isTrusted = indexedChanges.every(({ index }) => getCellModel(index).trusted);
      // Undo restores a cell as it was when it was deleted, and no later message from the kernel reaches it.
      for (const cell of indexedChanges.map(({ index }) => getCellModel(index))) {
        replaceWidgetOutputs(cell, () => BLANK_DATA);
        cell.executionState = "idle";
      }
      applyAsUndoStep(notebook, () => {
        for (const { index, cells } of indexedChanges.sort((first, second) => second.index - first.index)) {
          for (const cell of cells) {
            if (cell.cell_type === "code") cell.metadata.trusted = isTrusted;
          }
          notebook.deleteCell(index);
          notebook.insertCells(index, cells);
        }
      });
      return true;
    },
  };
}

async function initialize({ model }) {
  // These are not part of the widget manager's public API. Without them this tab never announces itself, and the
  // kernel reads the saved file.
  const context = model.widget_manager?.context;
  const kernel = context?.sessionContext?.session?.kernel;
  if (!kernel || !context.model?.sharedModel?.cells) return;

  const commands = createCommands(model.widget_manager);
  const announceTab = () => model.send({ type: "announce", clientId: kernel.clientId, path: context.path });

  function sendReply(requestId, reply) {
    const bytes = new TextEncoder().encode(JSON.stringify(reply));
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      const isLast = start + CHUNK_BYTES >= bytes.length;
      const chunk = bytes.slice(start, start + CHUNK_BYTES).buffer;
      model.send({ type: "reply", clientId: kernel.clientId, requestId, isLast }, undefined, [chunk]);
    }
  }

  async function runCommand({ requestId, clientId, command, ...options }) {
    if (clientId !== kernel.clientId) return;
    if (!requestId) return commands[command](options);
    try {
      sendReply(requestId, { result: await commands[command](options) });
    } catch (error) {
      sendReply(requestId, { error: String(error) });
    }
  }

  // anywidget drops every message to a model whose script took over two seconds to load, so listen on the comm itself.
  const { comm } = await model.widget_manager.get_model(model.get("comm_id"));
  comm.on_msg(({ content: { data } }) => {
    if (data.method === "custom") runCommand(data.content); // A returned promise would delay all later messages.
  });
  context.pathChanged.connect(announceTab);
  announceTab();
  return () => context.pathChanged.disconnect(announceTab);
}

export default { initialize };
