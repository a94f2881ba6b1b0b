"""Pure planning: what to keep of each value, and at which width. Nothing here touches a tensor."""
