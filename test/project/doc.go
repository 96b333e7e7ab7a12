// Package project holds the tests of the repository as a whole: its layering, its manual, and its use from outside.
package project
