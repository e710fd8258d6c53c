// The output channels of a direct convolution, as the micro-kernel's columns.
#ifndef FASTOPS_CONV_PANELS_H
#define FASTOPS_CONV_PANELS_H

#include "sparse.h"
#include "window.h"

// A group's output channels are cut into panels of `panel` lanes. With `paired`, each takes two lanes
// (tile.h).
RECORD(conv_panels, { dim columns, panel, paired, panel_block; });

INLINE dim panel_count(const window *g, const conv_panels *c) {
    return g->groups * ceil_div(c->columns << c->paired, c->panel);
}

// Points the product at a panel's group of input channels, and returns the panel's output channels.
INLINE span open_panel(product *block, const window *g, const conv_panels *c, dim panel) {
    span columns = next_block(&panel, c->panel >> c->paired, c->columns);
    block->a = g->x + panel * (g->channels / g->groups);
    block->columns = (columns.end - columns.start) << c->paired;
    return (span){panel * c->columns + columns.start, panel * c->columns + columns.end};
}

#endif
