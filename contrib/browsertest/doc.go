// Package browsertest tests the HTML report in headless Chromium. It is a module of its own, so that users of gpumr
// do not depend on a browser's driver.
package browsertest
