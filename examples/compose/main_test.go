package main

func Example() {
	main()
	// Output: 1048576 elements, the last of them 1.5
}
