package all_test

import (
	"fmt"

	"github.com/gpumr/gpumr/mr/driver"
	_ "github.com/gpumr/gpumr/mr/driver/all"
)

func Example() {
	fmt.Println(driver.Names())
	// Output: [cuda hip metal sim]
}
