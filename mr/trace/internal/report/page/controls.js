// Buttons and radio buttons.

function button(text, action) {
  return Object.assign(element("button", text), { onclick: action });
}

// disable greys a button out. Unlike the disabled attribute, it leaves the focus where it is.
function disable(control, disabled) {
  control.ariaDisabled = String(disabled);
}

// offer fills a fieldset with a radio button for each [name, action], and returns a function that checks one by name.
// It skips choices that are false.
function offer(id, choices) {
  const inputs = choices.filter(Boolean).map(([name, action]) => {
    const input = Object.assign(element("input"), { type: "radio", name: id, value: name, onchange: action });
    byId(id).append(element("label", input, element("span", name)));
    return input;
  });
  byId(id).hidden = inputs.length < 2;
  return (name) => {
    const chosen = inputs.find((input) => input.value === name);
    for (const input of inputs) input.checked = input === chosen;
  };
}

// A browser leaves a control that gets the focus where it is, if any part of it shows. With no relatedTarget, the
// reader has only come back from another window, and the page must stay where it is.
addEventListener("focusin", ({ target, relatedTarget }) => {
  if (relatedTarget && target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
});

// copyButton copies the text that a function returns. It uses the copy command, because navigator.clipboard does not
// exist on a page that is served over plain HTTP.
function copyButton(name, text) {
  const made = button(name, () => {
    const source = element("pre.offscreen", text());
    document.body.append(source);
    getSelection().selectAllChildren(source); // some browsers copy nothing without a selection
    source.oncopy = (event) => {
      event.clipboardData.setData("text/plain", source.textContent);
      event.preventDefault();
    };
    made.textContent = document.execCommand("copy") ? "Copied" : "The browser refused";
    source.remove();
    made.focus();
  });
  made.className = "copy";
  made.ariaLive = "polite";
  made.onblur = () => (made.textContent = name);
  return made;
}
