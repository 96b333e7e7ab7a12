// Package elastic checks, in whole stacks, the memory that comes and goes under fixed addresses: blocks that grow in
// place, pools that sleep, and pools that give each other their idle memory.
package elastic
