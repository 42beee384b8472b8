"""The sweep file: its types, its search-space syntax and its reader."""
