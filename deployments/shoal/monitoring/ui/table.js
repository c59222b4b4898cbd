// Tables that change in place, so that a scroll position or a selection outlasts an update.
// Names and messages come from models and clients, so they only ever enter the page as text.

const SVG = "http://www.w3.org/2000/svg";

function append(parent, tag) {
  return parent.appendChild(document.createElement(tag));
}

// A value is a text, a number, or an object with `text` and `tone`.
export function write(element, value, kind = "") {
  const text = String(value?.text ?? value ?? "");
  const classes = `${kind} ${value?.tone ?? ""}`.trim();
  if (element.textContent !== text) element.textContent = text;
  if (element.className !== classes) element.className = classes;
}

function draw(cell, values) {
  if (!cell.firstChild) {
    cell.appendChild(document.createElementNS(SVG, "svg")).appendChild(document.createElementNS(SVG, "polyline"));
  }
  const top = Math.max(...values, 1);
  const points = values.map((value, index) => `${120 - 2 * (values.length - 1 - index)},${17 - (16 * value) / top}`);
  cell.querySelector("polyline").setAttribute("points", points.join(" "));
}

export class Table {
  // Each column is [heading, function of a row, kind]. A row's note gets the whole width below it.
  constructor(parent, title, { key, columns, note = () => "" }) {
    Object.assign(this, { key, columns, note, bodies: new Map(), section: append(parent, "section") });
    this.section.id = title.toLowerCase().replaceAll(" ", "-");
    this.section.hidden = true;
    write(append(this.section, "h2"), title);
    this.caption = append(this.section, "p");
    this.table = append(this.section, "table");
    const head = this.table.createTHead().insertRow();
    for (const [heading, , kind] of columns) write(append(head, "th"), heading, kind);
  }

  show(rows, caption = "") {
    const wanted = new Map(rows.map((row) => [JSON.stringify(this.key(row)), row]));
    this.section.hidden = !rows.length;
    write(this.caption, caption);
    for (const [key, body] of this.bodies) {
      if (!wanted.has(key) && this.bodies.delete(key)) body.remove();
    }
    let previous = this.table.tHead;
    for (const [key, row] of wanted) {
      const body = this.bodies.get(key) ?? this.#add(key);
      if (previous.nextSibling !== body) previous.after(body);
      this.#fill((previous = body), row);
    }
  }

  #add(key) {
    const body = document.createElement("tbody");
    const [cells, note] = [body.insertRow(), body.insertRow()];
    for (const [heading] of this.columns) cells.insertCell().dataset.label = heading;
    note.className = "note";
    note.insertCell().colSpan = this.columns.length;
    this.bodies.set(key, body);
    return body;
  }

  #fill(body, row) {
    const [cells, note] = body.rows;
    this.columns.forEach(([, value, kind], index) => (kind === "trend" ? draw : write)(cells.cells[index], value(row), kind));
    write(note.cells[0], this.note(row), "prose");
    note.hidden = !note.textContent;
  }
}
