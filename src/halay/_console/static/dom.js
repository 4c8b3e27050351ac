// Making and updating elements. A string only ever becomes a text node.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child !== false && child != null));
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

let lastId = 0;

export function newId() {
  return `element-${++lastId}`;
}

// Text that is the same stays untouched, and with it the user's selection.
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function setMessage(element, text) {
  setText(element, text);
  element.hidden = !text;
}

// Returns a function that makes `parent` show a list of items. `make` gives an item's element and a function that
// updates it. An element stays for as long as its key does, so that it keeps the focus.
export function keyedList(parent, keyOf, make) {
  const shown = new Map();
  return (items) => {
    const keys = items.map(keyOf);
    const wanted = new Set(keys);
    for (const [key, { element }] of shown) {
      if (!wanted.has(key)) {
        element.remove();
        shown.delete(key);
      }
    }
    let next = parent.firstElementChild;
    items.forEach((item, index) => {
      if (!shown.has(keys[index])) shown.set(keys[index], make(item));
      const { element, update } = shown.get(keys[index]);
      update?.(item);
      if (element === next) next = next.nextElementSibling;
      else parent.insertBefore(element, next);
    });
  };
}
