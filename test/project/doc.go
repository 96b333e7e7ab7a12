// Package project holds the tests of the repository as a whole: its layering, manual, API and use from outside.
package project
