// A colouring sorts the blocks into a few groups: { groups: [{ name, colour }], groupOf: one for each block }.
// A colour is the name of a CSS property, so that it follows the theme.

const seriesColours = 10;
const seriesColour = (rank) => (rank < seriesColours ? `--series-${rank}` : "--other");

// colourByRank gives each of the first names a colour, and the rest one between them.
function colourByRank(names, ranks, rest) {
  const groups = names.slice(0, seriesColours).map((name, rank) => ({ name, colour: seriesColour(rank) }));
  const others = names.length - seriesColours;
  if (others > 0) groups.push({ name: plural(others, rest), colour: "--other" });
  return { groups, groupOf: ranks.map((rank) => Math.min(rank, seriesColours)) };
}

// colourByHolder colours the largest holders. The one of the favoured rank, if any, goes first: at the foot of the
// timeline, its growth is plain to see.
function colourByHolder({ data, blocks }, favouredRank = 0) {
  const placeOf = (rank) => (rank === favouredRank ? 0 : rank < favouredRank ? rank + 1 : rank), titles = [];
  data.holders.forEach((holder, rank) => (titles[placeOf(rank)] = holder.title));
  return {
    ...colourByRank(titles, blocks.holder.map(placeOf), "other holder"),
    colourOfHolder: (rank) => seriesColour(placeOf(rank)),
  };
}

function colourByStream({ data, blocks }) {
  const used = [...new Set(blocks.stream)], ranks = new Map(used.map((stream, rank) => [stream, rank]));
  return colourByRank(used.map((i) => data.streams[i]), blocks.stream.map((i) => ranks.get(i)), "other stream");
}

// colourBySize has a class for each factor of four below the largest block.
function colourBySize({ blocks }) {
  const classes = 6, largest = blocks.size.reduce((a, b) => Math.max(a, b), 4 ** classes);
  const top = 4 ** Math.floor(Math.log2(largest) / 2);
  const floors = Array.from({ length: classes }, (_, i) => (i + 1 < classes ? top / 4 ** i : 0));
  const name = (floor, i) => (floor ? `from ${formatBytes(floor)}` : `under ${formatBytes(floors[i - 1])}`);
  return {
    groups: floors.map((floor, i) => ({ name: name(floor, i), colour: `--size-${i}` })),
    groupOf: blocks.size.map((size) => floors.findIndex((floor) => size >= floor)),
  };
}

function colourMatches({ found }) {
  return {
    groups: [{ name: "matches", colour: "--series-0" }, { name: "all others", colour: "--other" }],
    groupOf: found.matches.map((match) => 1 - match),
    colourOfHolder: () => "--series-0",
  };
}

const cssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// shadesOf returns four shades of a #rrggbb colour, which tell neighbouring blocks apart.
function shadesOf(colour) {
  const channels = [1, 3, 5].map((i) => parseInt(colour.slice(i, i + 2), 16));
  return [0, 11, -9, 5].map((shift) => {
    const rgb = channels.map((channel) => Math.min(255, Math.max(0, channel + shift)));
    return { rgb, css: `rgb(${rgb})` };
  });
}
