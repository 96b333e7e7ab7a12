// The captions and the legend of the charts.

function showLegend(view) {
  const { workload, allocator: { map, name, reserved, unlisted }, colouring } = view;
  const key = (colour, text) => element("li", swatch(colour), element("span", text));
  byId("legend").replaceChildren(...[
    ...colouring.groups.map((group) => key(group.colour, group.name)),
    unlisted > 0 && key("--unlisted", "live, but not listed"),
    map.reservedRanges && key("--reserved", "reserved, not live"),
  ].filter(Boolean));
  const who = view.allocator === workload.data.allocators[0] ? "the program" : `“${name}”`;
  const known = reserved?.some((level) => level.bytes >= 0 && level.event < workload.events);
  byId("reading").textContent = dotted(known ? `the line is what ${who} reserved` : "reserved memory is unknown",
    !workload.data.peakUnknown && "the dot is the peak");
  byId("map-about").textContent = map.madeUp ? "the trace has no usable addresses, so these are by first fit" :
    dotted(`as ${who} had them`, map.bands.length > 1 && "unused ranges left out");
}
