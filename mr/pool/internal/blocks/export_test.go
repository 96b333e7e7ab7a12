package blocks

import "unsafe"

// Footprint returns the bytes of Go memory that describe blocks.
func (t *Table) Footprint() int {
	return cap(t.records)*recordSize + cap(t.buckets)*int(unsafe.Sizeof(ID(0)))
}
