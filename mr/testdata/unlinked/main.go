// Command unlinked probes for devices with no back end linked.
package main

import (
	"fmt"
	"unsafe"

	"github.com/gpumr/gpumr/mr"
)

func main() {
	fmt.Println(mr.DeviceCount("gpu"))
	fmt.Println(mr.ContextActive("hip"))
	fmt.Println(mr.IsPinned(unsafe.Pointer(new(int))))
}
